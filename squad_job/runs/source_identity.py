"""Describes a caller's function by its source, for code that cannot be known by what it computes."""

import ast
import inspect
import linecache
import numbers
import types
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from squad_job.runtime.files import fingerprint

_DEEPEST = 4  # levels of containers, counting the two that hold a function's variables


def name_of(code: Any) -> str:
    return getattr(code, "__qualname__", type(code).__qualname__)


def by_source(code: Any) -> str:
    return f"{name_of(code)} ({fingerprint(_body_and_constants(code))[:8]})"


def by_source_and_values(code: Any) -> str:
    """Labels code by its source, and by the numbers and texts in the dicts, tuples, attributes and scalars it sees."""
    function = inspect.unwrap(getattr(code, "__func__", code))
    roots = [getattr(code, "__self__", code), getattr(code, "args", ()), getattr(code, "keywords", {})]
    if inspect.isfunction(function):
        seen = inspect.getclosurevars(function)
        roots += [dict(seen.nonlocals), dict(seen.globals), function.__defaults__, function.__kwdefaults__]
    return f"{name_of(code)} ({fingerprint([_body_and_constants(code), _values_in(tuple(roots), _DEEPEST)])[:8]})"


def _values_in(value: Any, depth: int) -> list[str]:
    if getattr(value, "shape", None) == () and hasattr(value, "numpy"):
        value = value.numpy()
    if not depth or isinstance(value, numbers.Number | str | types.ModuleType | type):
        return _literals([value])
    attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    parts = value if isinstance(value, tuple) else attributes.values()
    return [found for part in parts for found in _values_in(part, depth - 1)]


def by_config(part: Any, config: dict[str, Any]) -> str:
    settings = ", ".join(f"{key}={value}" for key, value in sorted(config.items()) if key != "jit_compile")
    return f"{name_of(part)}({settings})"


def _body_and_constants(code: Any) -> Any:
    """Returns a function's own statements, and the numbers and texts that it reads. What it calls is not followed."""
    if isinstance(code, partial):
        return [_body_and_constants(code.func), _literals([*code.args, *code.keywords.values()])]
    function = inspect.unwrap(getattr(code, "__func__", code))
    if not inspect.isfunction(function):
        return [type(code).__qualname__, _literals(getattr(code, "__dict__", {}).values())]
    seen = inspect.getclosurevars(function)
    values = [*seen.nonlocals.values(), *(v for _, v in sorted(seen.globals.items())), *(function.__defaults__ or ())]
    return [_source_of(function.__code__) or _bytecode_of(function.__code__), _literals(values)]


def _source_of(code: types.CodeType) -> list[str]:
    """Returns the statements without comments, docstring or layout. Unlike bytecode, they are alike on any Python."""
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return []
    bodies: list[Sequence[ast.AST]] = []
    wanted = code.co_name, code.co_firstlineno
    for node in ast.walk(module):
        if isinstance(node, ast.Lambda) and ("<lambda>", node.lineno) == wanted:
            bodies.append([node])
        elif isinstance(node, ast.FunctionDef) and (node.name, _first_line(node)) == wanted:
            bodies.append(node.body[ast.get_docstring(node) is not None :])
    if len(bodies) != 1:  # There is no source, or several lambdas share the line.
        return []
    return [_outline(node) for statement in bodies[0] for node in ast.walk(statement)]


def _first_line(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(decorator.lineno for decorator in function.decorator_list)])


def _outline(node: ast.AST) -> str:
    """Describes a node by its type and names. `ast.dump` would show fields that depend on Python's version."""
    words = (getattr(node, field, None) for field in ("id", "attr", "arg", "value"))
    return " ".join([type(node).__name__, *_literals(words)])


def _bytecode_of(code: types.CodeType) -> list[Any]:
    inner = [_bytecode_of(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [code.co_code.hex(), code.co_names, _literals(code.co_consts), inner]


def _literals(values: Iterable[Any]) -> list[str]:
    return [repr(value) for value in values if isinstance(value, numbers.Number | str)]
