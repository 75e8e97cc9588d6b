"""In a rank that has `watch.c` preloaded: names each file operation, and makes one of them go wrong."""

import ctypes
import os
import re
import signal
from collections import Counter

from tests import faults

_GO_ON, _FAIL, _TEAR = range(3)
_NEED_SPACE = {"create", "mkdir", "write", "truncate"}
_hooks = []


def go_wrong(prefix, listing, point=None, fault=None):
    """A point is an operation, its path and its count there, so it does not depend on how threads take turns."""
    seen, lines, has_happened = Counter(), listing.open("w", buffering=1), []

    def hook(operation, path):
        operation, path = operation.decode(), os.path.relpath(path.decode(), prefix)
        path = re.sub(r"\.[0-9a-f]{8}\.partial|(?<=\.tmp)\w{6}$|(?<=/tmp)\w{8}$", "*", path)
        if path.startswith("stderr") or (operation == "fsync" and path.endswith(".lock")):  # It beats by the clock.
            return _GO_ON
        if has_happened:
            return _FAIL if fault == "full disk" and operation in _NEED_SPACE else _GO_ON
        if not path.startswith(("checkpoints", "models")):
            return _GO_ON
        seen[operation, path] += 1
        lines.write((name := f"{operation} {path} {seen[operation, path]}") + "\n")
        if name != point:
            return _GO_ON
        has_happened.append(True)
        if fault == "crash" and operation != "write":
            faults.send(signal.SIGKILL)()
        return _TEAR if fault == "crash" else _FAIL

    _hooks.append(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)(hook))
    ctypes.CDLL(None).watch(os.fsencode(prefix), _hooks[-1])
