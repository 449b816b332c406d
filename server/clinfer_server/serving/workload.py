"""What a front end makes of a request in any protocol, and how it gives that to the engine."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from clinfer.descriptions import Shape
from clinfer.errors import Error
from clinfer.retention import Retention
from clinfer.tensor_info import Array, DType

if TYPE_CHECKING:
    from clinfer_server.runtime import RunSlot


class RegionPart(NamedTuple):
    """A tensor in a shared-memory region of Triton's protocol. An output's layout is known after the run."""

    region: str
    offset: int
    size: int
    dtype: DType | None = None
    shape: Shape | None = None


class Workload(NamedTuple):
    network: str
    inputs: Mapping[str, Array | str | RegionPart] = {}
    """A string is an import's id. An array need not be aligned."""
    outputs: Mapping[str, str | RegionPart | None] = {}
    timeout: float = math.inf
    key: bytes | None = None
    """As in the runtime's `Call`."""
    version: str | None = None
    """Set in the Open Inference Protocol, and only there. If it is empty, any version will do."""
    classes: Mapping[str, int] = {}
    """The outputs that are wanted as so many top classes."""
    preprocessor: str | None = None
    """As in the runtime's `Call`."""
    priority: int = 0
    """A level of the model's config.pbtxt, where 1 is the first. 0 is its default."""
    retention: Retention | None = None
    error: Error | None = None
    """Why the request could not be read. The engine counts it, and answers with that."""

    def names_regions(self) -> bool:
        return RegionPart in map(type, (*self.inputs.values(), *self.outputs.values()))


class Origin(NamedTuple):
    """What the workloads of one call have in common."""

    transport: str
    """The label in metrics."""
    peer: str
    """gRPC's name for the connection. Connections take turns."""
    deadline: float
    stream_key: str | None = None
    trace: tuple[str, str] | None = None
    """The caller's W3C `traceparent` and `tracestate`, if the server traces."""


class Result(NamedTuple):
    outputs: Mapping[str, Array | RegionPart]
    """Those that were imported are left out."""
    version: str = ""


Completion: TypeAlias = Callable[[Result | Error], None]
"""Called once, on any thread. It must not wait."""


class Cancellable(Protocol):
    def has_ended(self) -> bool: ...


class Submitter(Protocol):
    """The engine as a front end sees it, in the same process or over a channel."""

    def submit(
        self, workload: Workload, origin: Origin, arrived: float, call: Cancellable, done: Completion
    ) -> "RunSlot | None":
        """If a slot is returned, the caller must run it. `arrived` is by `time.monotonic`."""

    def cancel(self, call: Cancellable) -> None:
        """Say that a call has ended before all its workloads were answered."""
