"""Declares a setting as a dataclass field, and parses and checks its value.

This is not pydantic, which would nearly double the time that --help takes, and refuses `--max_steps 1e3`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, field
from typing import Any, Literal, get_args, get_origin

from squad_job.errors import InputError

Check = tuple[Callable[[Any], bool], str]  # a test of the value, and the words that follow "it must be"
BOOLEAN_WORDS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)


class _Default:
    """Marks a value that the user did not give. Unlike a list of given names, it survives `dataclasses.replace`."""


class _DefaultInt(int, _Default): ...


class _DefaultFloat(float, _Default): ...


class _DefaultText(str, _Default): ...


def as_default(value: Any) -> Any:
    """Marks a number or a text as not given, so that the job may still choose another."""
    kind = _DefaultText if isinstance(value, str) else _DefaultFloat if isinstance(value, float) else _DefaultInt
    return kind(value)


def is_default(value: Any) -> bool:
    """Tells whether a setting's value is one that `as_default` has marked. An equal value that was given is not."""
    return isinstance(value, _Default)


def setting(
    default: Any,
    description: str,
    *,
    aliases: Sequence[str] = (),
    check: Check | None = None,
    choices: Sequence[str] = (),
    role: str = "",
    shown: str = "",
    task: str = "",
    placeholder: str = "",
    inherited: bool = False,
) -> Any:
    """Declares a setting.

    `shown` describes a default that is computed later. `task` names the only task that has the setting. `placeholder`
    stands for the value in --help. An `inherited` setting defaults to the value that the model was trained with.

    `role` is one of:

    - "course": is a training setting, which changes what the model learns, so a resume must keep it;
    - "variant": gives the run another default name, but a resume by name may change it;
    - "judging": is an evaluation setting, which changes the scores but not the model;
    - "action": asks for something once, so it is never saved as on.
    """
    metadata: dict[str, Any] = {"help": description, "aliases": aliases, "check": check, "choices": choices}
    metadata |= {"role": role, "shown": shown, "task": task, "placeholder": placeholder, "inherited": inherited}
    return field(default=as_default(default) if inherited else default, metadata=metadata)


def value_type(declared: Field) -> type:
    """Returns the type of one value: `int` for `int | None`, and `str` for `tuple[str, ...]`."""
    return (get_args(declared.type) or (declared.type,))[0]


def is_list(declared: Field) -> bool:
    return get_origin(declared.type) is tuple


def checked(declared: Field, value: Any) -> Any:
    """Converts a value, which may be text, to the setting's type. Raises `InputError` if it is not allowed."""
    if is_list(declared):
        items = value if isinstance(value, list | tuple) else [] if value in (None, "") else [value]
        return tuple(_checked_item(declared, item) for item in items)
    optional = type(None) in get_args(declared.type)
    unset_words = ("",) if value_type(declared) is str else ("", "none", "null")
    if optional and (value is None or (isinstance(value, str) and value.lower() in unset_words)):
        return None
    return _checked_item(declared, value)


def _checked_item(declared: Field, value: Any) -> Any:
    words = [word for option in get_args(declared.type) if get_origin(option) is Literal for word in get_args(option)]
    if is_default(value) or value in words:
        return value
    parse, expected = _PARSERS[value_type(declared)]
    try:
        parsed = parse(value)
    except (ValueError, TypeError, KeyError, OverflowError):
        parsed = MISSING
    check, choices = declared.metadata["check"], declared.metadata["choices"]
    if choices and parsed not in choices:
        expected = "one of " + ", ".join(choices)
    elif parsed is not MISSING:
        if not check or check[0](parsed):
            return parsed
        expected = check[1]
    raise InputError(f"--{declared.name} is {value!r}, but it must be {' or '.join([expected, *words])}.")


def _number(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def _whole_number(value: Any) -> int:
    if not _number(value).is_integer():
        raise ValueError
    return int(float(value))


def _text(value: Any) -> str:
    if value in (None, "") or isinstance(value, bool | dict | list | tuple):
        raise ValueError
    return str(value)


_PARSERS: dict[type, tuple[Callable[[Any], Any], str]] = {
    bool: (lambda value: BOOLEAN_WORDS[str(value).lower()], "true or false"),
    int: (_whole_number, "a whole number"),
    float: (_number, "a number"),
    str: (_text, "text"),
}
