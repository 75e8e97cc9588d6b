"""Progress bars that also read well in a log, or behind a launcher that prefixes each line."""

import sys
from contextlib import suppress
from typing import Any

from tqdm import tqdm

_SECONDS_A_LINE = 30


def progress_bar(name: str, *, leave: bool = True, **options: Any) -> tqdm:
    if sys.stderr.isatty():
        return tqdm(desc=name, leave=leave, mininterval=0.2, dynamic_ncols=True, **options)
    shape = "{desc}: {n_fmt}/{total_fmt} ({percentage:.0f}%), {elapsed} so far, {remaining} to go{postfix}"
    pace: dict[str, Any] = {"mininterval": _SECONDS_A_LINE, "miniters": 1, "delay": 0 if leave else _SECONDS_A_LINE}
    return tqdm(desc=name, leave=leave, file=_WholeLines(), bar_format=shape, position=0, **pace, **options)


class _WholeLines:
    def write(self, text: str) -> None:
        if text.strip():
            with suppress(OSError):
                sys.stderr.write(text.strip() + "\n")
                sys.stderr.flush()

    def flush(self) -> None:
        pass
