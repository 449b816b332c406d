"""Networks, imported memory, scheduling and the profiler. It knows no transport."""

from clinfer_server.runtime.dispatcher import Call
from clinfer_server.runtime.engine import Engine
from clinfer_server.runtime.memory.regions import NamedMode, Region, Registration, open_segment
from clinfer_server.runtime.memory.views import RegionSlice, slice_in_descriptor, slice_over
from clinfer_server.runtime.profiling.counters import NetworkStatistics, Statistics
from clinfer_server.runtime.scheduling.job import Outcome, Waiter
from clinfer_server.runtime.scheduling.request_bytes import RequestBytes
from clinfer_server.runtime.scheduling.scheduler import RunSlot
from clinfer_server.runtime.settings import Settings

__all__ = [
    "Call",
    "Engine",
    "NamedMode",
    "NetworkStatistics",
    "Outcome",
    "Region",
    "RegionSlice",
    "Registration",
    "RequestBytes",
    "RunSlot",
    "Settings",
    "Statistics",
    "Waiter",
    "open_segment",
    "slice_in_descriptor",
    "slice_over",
]
