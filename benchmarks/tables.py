"""Prints figures as Markdown tables."""

import os
import platform
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

OURS = "squad_job"


def spread(values: Sequence[float], unit: str = "", digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f}{unit} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round, so that a machine whose speed drifts treats both alike."""
    return [a / b for a, b in zip(above, below, strict=True)]


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def cpu_name() -> str:
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M))
    name = facts.get("model name", platform.machine())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {name} (family {facts.get('cpu family')}, model {facts.get('model')})"
    )
