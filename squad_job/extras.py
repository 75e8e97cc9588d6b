"""Optional libraries, imported on use."""

import importlib
from typing import Any

from squad_job.errors import InputError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the extra '{extra}' ({error}). Run: pip install 'squad_job[{extra}]'"
        ) from None
