"""Plain values that pass between a program and a runtime, in process or over the wire."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from clinfer.defaults import Precision as Precision
from clinfer.tensor_info import Array, TensorInfo

Shape: TypeAlias = tuple[int, ...]
Direction: TypeAlias = Literal["input", "output"]


class SequenceControl(NamedTuple):
    """An input that the runtime fills at each step of a sequence, as Triton's `control_input`."""

    kind: Literal["start", "end", "ready", "id"]
    values: tuple[float, float] = (0, 1)
    """For false, and for true."""


@dataclass(frozen=True)
class NetworkOptions:
    """How to load a network. `backends` and `precision` default to the runtime's."""

    backends: Sequence[str] = ()
    hints: Mapping[str, str] = field(default_factory=dict)
    """Node name -> the backend to try first."""
    precision: Precision | None = None
    fusion: bool = True
    winograd: bool = True
    shapes: Sequence[Mapping[str, Shape]] = ()
    """Sets of input shapes to compile kernels for before the network is ready."""
    max_batch: int | None = None
    """The most rows that waiting requests are joined into; 0 or 1 is off. Without it, whatever gains."""
    signature: str | None = None
    """Which of a TFLite file's signatures to serve. Without it, the file's first subgraph."""
    processing: Mapping[str, Any] = field(default_factory=dict)
    """The settings file's keys for text and images. They name files, so only a `Runtime` takes them."""
    state: Mapping[str, str] | Literal["auto"] | None = None
    """Input -> the output that feeds it at a sequence's next step. "auto" pairs the usual names."""
    initial_state: Mapping[str, Array] = field(default_factory=dict)
    """Input -> its value at a sequence's first step, where that is not zeros of batch 1."""
    returned_state: Collection[str] = ()
    """The outputs of `state` that a step returns too, as Triton's may."""
    sequence_idle_seconds: float | None = None
    """How long a sequence lasts with no step. Without it, ten minutes."""
    sequence_controls: Mapping[str, SequenceControl] = field(default_factory=dict)
    devices: Sequence[str] = ()
    """Selectors among the runtime's devices. It has a replica on each that matches, or else on all."""


@dataclass(frozen=True)
class Workload:
    """One unit of work in a run. `flops` and `bytes` count what it must compute and move; 0 is unknown."""

    name: str
    backend: str
    nodes: tuple[str, ...]
    method: str = ""
    flops: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class NetworkInfo:
    name: str
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    placement: Sequence[Workload]
    fallbacks: Mapping[str, str]
    """Node name -> why it does not run on the first backend that was asked for."""
    weight_bytes: int
    arena_bytes: int
    batch_axes: Mapping[str, int] = field(default_factory=dict)
    """Input or output name -> the axis along which requests are joined. Empty if they are not."""
    unbatched_reason: str = ""
    """Why requests cannot be joined, unless `max_batch` turned that off."""
    length_axes: Mapping[str, int] = field(default_factory=dict)
    """Input name -> the axis along which joined requests may differ. Empty if they must have equal shapes."""
    unpadded_reason: str = ""
    """Why they must, if an input has an open size that could be a length."""
    metadata: Mapping[str, str] = field(default_factory=dict, repr=False)
    """ONNX's metadata_props, or TFLite's metadata and the text files that are zipped onto it."""
    signature: str = ""
    """The TFLite signature that is served, if any."""
    signatures: Sequence[str] = ()
    """All that the file has."""
    bare_inputs: Sequence[TensorInfo] = ()
    """The model's own tensors, if `inputs` is text or an image. A request may give these instead."""
    bare_outputs: Sequence[TensorInfo] = ()
    state: Mapping[str, str] | None = field(default=None, repr=False)
    """Input -> the output that feeds it, if it has sequences. Those are not in `inputs` and `outputs`."""
    state_in_place: Sequence[str] = field(default=(), repr=False)
    """The inputs of `state` that are caches, and grow with no copy."""
    version: str = "1"
    """Its folder's number in a model repository."""
    device: str = ""
    """The names of the OpenCL devices that it runs on, if any."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """Those in force, as the settings file names them."""


@dataclass(frozen=True)
class Import:
    """Memory bound to one input or output. Unless it is `zero_copy`, `reason` says why it is copied."""

    id: str
    zero_copy: bool
    reason: str = ""
