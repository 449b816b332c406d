"""What the runtime asks of a backend: Backend -> Executable (a subgraph) -> Plan (one set of shapes)."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from clinfer.descriptions import Shape, Workload
from clinfer.errors import InvalidArgumentError, UnsupportedError
from clinfer.tensor_info import Array, DType, TensorInfo
from clinfer_server.backends.budget import Budget
from clinfer_server.graph import Graph, Node

Progress = Callable[[int, int], None]
"""Told how many kernels are compiled, and how many there are."""


@dataclass(frozen=True)
class CompileOptions:
    precision: Literal["fp32", "fp16"] = "fp32"
    fusion: bool = True
    winograd: bool = True
    # Internal switches for the fast paths; see `clinfer.fast_paths`.
    persistent_kernels: bool = True
    tile_fusion: bool = True
    flash_attention: bool = True
    overlapped_upload: bool = True
    packed_dots: bool = True
    half_arithmetic: bool = True
    repeated_layers: bool = True
    matrix_vector: bool = True
    may_refuse_part: bool = False
    """Whether `cpu` is there to take a whole part, so that `PartRefusedError` may be raised."""
    network: object = field(default_factory=object, compare=False, repr=False)
    """The same object for all the executables of one network, which share weights or a worker process."""


@dataclass(frozen=True)
class PlanInfo:
    """What a plan would do and need, found without compiling or allocating."""

    workloads: Sequence[Workload]
    outputs: Sequence[TensorInfo] | None
    weight_bytes: int
    arena_bytes: int
    family: object = field(default_factory=object, compare=False, repr=False)
    """The same object for plans whose workloads differ only in their sizes."""
    is_far_from_example: bool = False
    """Whether its kernels are general ones, tiled for much larger or smaller inputs."""


class NodeRefusedError(UnsupportedError):
    """Planning met a node that the backend cannot run after all; the next backend may."""

    def __init__(self, node: str, reason: str) -> None:
        super().__init__(f"node {node!r}: {reason}")
        self.node = node
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.node, self.reason), vars(self)


class PartRefusedError(NodeRefusedError):
    """The backend would rather leave the whole part to `cpu`, for this request."""


class ShapesRejectedError(InvalidArgumentError):
    """An operator cannot take its inputs."""

    repair: Mapping[tuple[str, int], int] = {}
    """Other sizes for the graph's inputs, by name and axis, that it might take."""


class ImportedMemory(Protocol):
    """Host memory that a device uses in place."""

    def close(self) -> None: ...


class DmaBufTensor(NamedTuple):
    """A tensor at a byte offset in a dma-buf."""

    descriptor: int
    offset: int
    staging: Array
    """Host memory with its shape and type. It is read-only if the dma-buf is."""
    fill_staging: Callable[[], None]


class ImportedDmaBuf(ImportedMemory, Protocol):
    """One run at a time may use it, inside a `with` block, during which the host leaves the dma-buf alone."""

    def is_verified(self) -> bool:
        """Whether the driver's import is known to work. Until then, runs must copy."""

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...


class HostTensor(NamedTuple):
    """A C-contiguous array in native byte order, and any import of memory that starts with it."""

    array: Array
    imported: ImportedMemory | None = None
    parts: Sequence["HostTensor"] = ()
    """If there are any, they hold an input's rows, and `array` gives only its shape and type."""


class EntryMove(NamedTuple):
    """So many entries of every plane of a pool, from one position to another."""

    source: int
    target: int
    entries: int


class DeviceMemory(Protocol):
    """Makes tensors that stay on a device. Each has an import, and lasts as long as its array.

    That array gives the shape and type. It has the values too, if they are few enough to decide a plan.
    """

    @property
    def budget(self) -> Budget: ...

    def empty(self, shape: Shape, dtype: DType) -> HostTensor:
        """For a run's output."""

    def empty_pool(self, shape: Shape, dtype: DType) -> HostTensor:
        """For caches, as [planes, entries, entry size]."""

    def upload(self, array: Array) -> HostTensor: ...

    def download(self, tensor: HostTensor) -> Array: ...

    def move_entries(self, source: HostTensor, target: HostTensor, moves: Sequence[EntryMove]) -> None:
        """Between two pools, or between parts of one that do not overlap."""


class Span(NamedTuple):
    """When a workload ran, in nanoseconds from the start of its plan's run."""

    start: int
    end: int
    workload: Workload | None = None
    """Given by a plan whose workloads depend on the data."""


class Result(NamedTuple):
    outputs: Sequence[Array]
    spans: Sequence[Span] = ()
    """One for each workload that ran if the run was timed, else none."""
    copied: Collection[int] = ()
    """The imported tensors that this run had to copy, by their places among the inputs, then the outputs."""


class Plan(Protocol):
    @property
    def info(self) -> PlanInfo:
        """`info.outputs` is None if only running tells the outputs' shapes."""

    def can_share(self, input_index: int, output_index: int) -> bool:
        """Whether that input and that output may be the very same memory."""

    def run(
        self, inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None], *, timed: bool = False
    ) -> Result:
        """Run and wait. Thread-safe.

        An output that is given has the type and shape in `info.outputs`, and is filled; for None, a
        new array is returned. An output that is not imported is written after every input was read.
        """


class Executable(Protocol):
    @property
    def concurrency(self) -> int:
        """How many runs can usefully be in flight at once."""

    @property
    def device_bytes(self) -> int:
        """The device memory that it holds now. What several executables share counts for one of them."""

    def describe(self, inputs: Sequence[Array]) -> PlanInfo: ...

    def plan(
        self, inputs: Sequence[Array], *, specialise: bool = False, progress: Progress | None = None
    ) -> Plan:
        """The plan for these inputs' shapes, and for their values where those decide a shape or a branch.

        Thread-safe, and a dictionary look-up for shapes met before. Other shapes reuse the compiled
        kernels if they can. `specialise` compiles kernels for exactly these shapes, which later calls
        get. Raises InvalidArgumentError if the graph cannot take the inputs, and NodeRefusedError.
        """

    def tile_for(self, inputs: Sequence[Array]) -> None:
        """Compile more general kernels, tiled for these shapes. Later plans for shapes near them get them."""

    def close(self) -> None: ...


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def refusal(self, node: Node, graph: Graph) -> str | None:
        """Why the backend cannot run this node, as far as can be told without shapes."""

    def prepare(self, graph: Graph, options: CompileOptions) -> Executable: ...

    def import_memory(self, memory: Array | DmaBufTensor) -> ImportedMemory | str:
        """Use the memory in place, or say why it has to be copied. A dma-buf gives an `ImportedDmaBuf`."""
