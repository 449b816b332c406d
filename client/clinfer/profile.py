"""What a network did while it was profiled: as events, a table, JSON or a trace."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import median

from clinfer.descriptions import Workload

_NODES_SHOWN = 4
_COLUMNS = {
    **dict.fromkeys(("workload", "backend", "method"), "<"),
    **dict.fromkeys(("runs", "median us", "share", "GFLOP/s", "GB/s"), ">"),
    "nodes": "<",
}


@dataclass(frozen=True, kw_only=True)
class Event(Workload):
    """One workload in one run. Times are in seconds; `start` counts from when profiling began."""

    run: int
    start: float
    duration: float


@dataclass
class Profile:
    """The latest events in order. `dropped` counts the older ones that did not fit."""

    events: list[Event] = field(default_factory=list)
    dropped: int = 0

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def to_trace(self) -> str:
        """Trace Event JSON, which Perfetto opens: one track for each backend."""
        tracks = {backend: tid for tid, backend in enumerate(sorted({e.backend for e in self.events}), 1)}
        names = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": tid, "args": {"name": backend}}
            for backend, tid in tracks.items()
        ]
        slices = [
            {
                "ph": "X",
                "name": event.name,
                "pid": 1,
                "tid": tracks[event.backend],
                "ts": event.start * 1e6,
                "dur": event.duration * 1e6,
                "args": asdict(event),
            }
            for event in self.events
        ]
        return json.dumps({"traceEvents": [*names, *slices]})

    def table(self) -> str:
        """One row for each workload, with its median time and the rate that it reached."""
        repeats: dict[tuple[object, ...], list[Event]] = defaultdict(list)
        for e in self.events:
            repeats[e.name, e.backend, e.nodes, e.method, e.flops, e.bytes].append(e)
        total = sum(event.duration for event in self.events)
        rows = [tuple(_COLUMNS), *(_row(events, total) for events in repeats.values())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        line = "  ".join(f"{{:{side}{width}}}" for side, width in zip(_COLUMNS.values(), widths, strict=True))
        return "\n".join(line.format(*row).rstrip() for row in rows)


def _row(events: list[Event], total: float) -> tuple[str, ...]:
    first = events[0]
    seconds = median(event.duration for event in events)
    share = sum(event.duration for event in events) / total if total else 0
    rates = (f"{work / seconds / 1e9:.1f}" if work and seconds else "" for work in (first.flops, first.bytes))
    timing = (str(len(events)), f"{seconds * 1e6:.1f}", f"{share:.1%}")
    return (first.name, first.backend, first.method, *timing, *rates, some(first.nodes))


def some(nodes: Sequence[str]) -> str:
    """Few enough for a table's cell."""
    more = f" and {len(nodes) - _NODES_SHOWN} more" if len(nodes) > _NODES_SHOWN else ""
    return ", ".join(nodes[:_NODES_SHOWN]) + more
