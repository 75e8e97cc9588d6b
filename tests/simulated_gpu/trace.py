"""Reads what a process did on the simulated GPU, from the file that it wrote under SIMULATED_GPU_TRACES."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class Event(NamedTuple):
    start: float
    seconds: float
    stream: int
    kind: str
    detail: str

    def overlaps(self, other):
        return min(self.start + self.seconds, other.start + other.seconds) - max(self.start, other.start) > 1e-5


@dataclass(frozen=True)
class Trace:
    events: list[Event]

    @classmethod
    def read(cls, path):
        rows = (line.split("\t") for line in path.read_text().splitlines())
        return cls(
            sorted(Event(float(start), float(seconds), int(stream), *rest) for start, seconds, stream, *rest in rows)
        )

    @classmethod
    def all_in(cls, folder):
        """Returns the traces of the processes that launched any work."""
        traces = map(cls.read, sorted(folder.glob("*.tsv")))
        return [trace for trace in traces if any(event.stream for event in trace.events)]

    def of(self, *kinds):
        return [event for event in self.events if event.kind in kinds]

    def steps(self, first, last, *, of):
        """Cuts out the time from step `first` to step `last`, in a compiled run of `of` steps.

        A program is known by its number of kernels. The one that runs about once a step marks the steps.
        """
        launches = Counter(event.detail for event in self.of("graph"))
        program = min(launches, key=lambda each: abs(launches[each] - of))
        starts = [event.start for event in self.of("graph") if event.detail == program]
        inside = [event for event in self.events if starts[first] <= event.start < starts[last]]
        return Steps(inside, last - first, starts[last] - starts[first])


@dataclass(frozen=True)
class Steps(Trace):
    count: int
    seconds: float

    def in_each(self, *kinds):
        return len(self.of(*kinds)) / self.count

    @property
    def milliseconds(self):
        return 1e3 * self.seconds / self.count

    @property
    def kernels_in_each(self):
        return sum(int(event.detail) for event in self.of("graph", "kernel")) / self.count

    @property
    def idle_share(self):
        return max(1 - sum(event.seconds for event in self.of("graph", "kernel")) / self.seconds, 0)
