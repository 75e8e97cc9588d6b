"""Parses a command line. It takes dashes or underscores, and booleans with or without a value."""

import argparse
import re
from collections.abc import Collection
from dataclasses import Field, fields
from typing import Any, NoReturn

from squad_job.config.declaration import BOOLEAN_WORDS, is_list, value_type
from squad_job.config.given import ALWAYS_ON, PRECISION_SWITCHES, advice_on_unknown
from squad_job.config.groups import GROUPS
from squad_job.errors import InputError


class Parser(argparse.ArgumentParser):
    """Adds the settings as flags, and raises `InputError` where argparse would exit."""

    def __init__(self, prog: str, usage: str = "%(prog)s [flags]", description: str = "") -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, usage, description, formatter_class=formatter, allow_abbrev=False)
        self._section: Any = self
        self._switches: set[str] = set()
        self.flags = ["--help"]

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See: {self.prog} --help")

    def begin_section(self, title: str | None) -> None:
        """Lists the flags that are added next under this title."""
        self._section = self.add_argument_group(title)

    def add(self, *names: str, **options: Any) -> None:
        """Adds a flag to the current section. It takes the arguments of `add_argument`."""
        self.flags += [name for name in names if name.startswith("--")]
        self._section.add_argument(*names, **options)

    def add_switch(self, name: str, description: str) -> None:
        self._switches.add(f"--{name}")
        self.add(f"--{name}", nargs="?", metavar="BOOL", default=argparse.SUPPRESS, help=description)

    def add_settings(self, only: Collection[str] | None = None, unlisted: Collection[str] = ()) -> None:
        """Adds a flag for each setting, or for `only` some. --help leaves out those that are `unlisted`."""
        if only is None:
            self._section = self
            self.add("--config", metavar="FILE", help="A YAML or JSON file of settings. Flags override it.")
            for name, precision in PRECISION_SWITCHES.items():
                self.add_switch(name, f"The same as --precision {precision}.")
            for name in ALWAYS_ON:
                self.add_switch(name, argparse.SUPPRESS)
        for group in GROUPS:
            self.begin_section(group.__doc__)
            for declared in fields(group):
                if only is None or declared.name in only:
                    self._add_setting(declared, listed=declared.name not in unlisted)

    def _add_setting(self, declared: Field, *, listed: bool) -> None:
        default = shown_default(declared)
        description = declared.metadata["help"] + (f" (default: {default})" if default else "")
        description = description if listed else argparse.SUPPRESS
        if value_type(declared) is bool:
            self.add_switch(declared.name, description)
            return
        choices = declared.metadata["choices"]
        usual = {int: "N", float: "X"}.get(value_type(declared), declared.name.split("_")[-1].upper())
        self.add(
            *(f"--{name}" for name in (declared.name, *declared.metadata["aliases"])),
            metavar="|".join(choices) if 0 < len(choices) < 6 else declared.metadata["placeholder"] or usual,
            default=argparse.SUPPRESS,
            help=description,
            **({"nargs": "+", "action": "extend"} if is_list(declared) else {}),
        )

    def parse(self, words: list[str]) -> dict[str, Any]:
        """Returns the flags by name. A setting is there only if it was given, and its value is still text."""
        normal: list[str] = []
        for word, following in zip(words, [*words[1:], ""], strict=False):
            if re.match(r"--[a-zA-Z][\w-]*(=|$)", word):
                name, equals, value = word[2:].partition("=")
                flag = "--" + name.replace("-", "_")
                if flag not in self.flags:
                    advice = advice_on_unknown(flag[2:], [known[2:] for known in self.flags])
                    raise InputError(f"Unknown flag --{name}. {advice}")
                bare_switch = flag in self._switches and not equals and following.lower() not in BOOLEAN_WORDS
                word = f"{flag}=true" if bare_switch else flag + equals + value
            elif normal and normal[-1] in self.flags and re.match(r"-(?!\d*\.?\d+$)\.?\d", word):
                word = f"{normal.pop()}={word}"  # argparse would take -1e-3 for a flag.
            normal.append(word)
        return vars(self.parse_args(normal))


def shown_default(declared: Field) -> str:
    default = declared.default
    if declared.metadata["shown"] or default is None:
        return declared.metadata["shown"]
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, tuple):
        return " ".join(default)
    return f"{default:g}" if isinstance(default, float) else str(default)
