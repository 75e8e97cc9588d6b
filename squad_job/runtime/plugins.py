"""Imports optional libraries, and finds plug-in modules, only when they are used."""

import importlib
import pkgutil
import shlex
from pathlib import Path
from typing import Any

from squad_job.errors import InputError

_PACKAGE = Path(__file__).parent.parent


def plugin_names(folder: str) -> list[str]:
    """Lists the modules in one of the package's folders, apart from `base` and any `_helper`. None is imported."""
    names = (module.name for module in pkgutil.iter_modules([str(_PACKAGE / folder)]))
    return [name for name in names if name != "base" and not name.startswith("_")]


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs the extra '{extra}' ({error}). Run: {install_command(extra)}") from None


def install_command(extra: str) -> str:
    """Returns a pip command with the extra's own libraries, so that it works wherever squad_job was installed from."""
    from importlib.metadata import distributions

    from packaging.requirements import Requirement

    listed = (Requirement(line) for found in distributions(name="squad_job") for line in found.requires or ())
    wanted = {
        str(each).partition(";")[0]: None
        for each in listed
        if each.marker and each.marker.evaluate({"extra": extra}) and not each.marker.evaluate({"extra": ""})
    }
    return shlex.join(["pip", "install", *(wanted or [f".[{extra}]"])])
