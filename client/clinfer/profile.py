"""What a network did while it was profiled: as events, a table, JSON or a trace."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from statistics import median


@dataclass(frozen=True)
class Event:
    """One workload in one run. Times are in seconds; `start` counts from when profiling began."""

    name: str
    backend: str
    nodes: tuple[str, ...]
    method: str
    flops: int
    bytes: int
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
        header = ("workload", "backend", "method", "runs", "median us", "share", "GFLOP/s", "GB/s", "nodes")
        rows = [header, *(_row(events, total) for events in repeats.values())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(map(format, row, map("{}{}".format, "<<<>>>>><", widths))).rstrip() for row in rows
        )


def _row(events: list[Event], total: float) -> tuple[str, ...]:
    first = events[0]
    seconds = median(event.duration for event in events)
    share = sum(event.duration for event in events) / total if total else 0
    rates = (f"{work / seconds / 1e9:.1f}" if work and seconds else "" for work in (first.flops, first.bytes))
    timing = (str(len(events)), f"{seconds * 1e6:.1f}", f"{share:.1%}")
    return (first.name, first.backend, first.method, *timing, *rates, ", ".join(first.nodes))
