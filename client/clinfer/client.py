"""The object that programs hold: it loads networks and makes shared memory."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike

from clinfer.client_state import ClientState
from clinfer.descriptions import NetworkInfo, NetworkOptions, Precision, Shape
from clinfer.dma_buf import DmaBuf
from clinfer.errors import ExternalWeightsError, InvalidArgumentError
from clinfer.network import Network
from clinfer.progress import progress_bar
from clinfer.runtime_api import Progress, RuntimeApi
from clinfer.shared_memory import NamedMemory, SharedMemory, SharedTensor, allocate
from clinfer.tensor_info import Array

if TYPE_CHECKING:
    from clinfer.graph import Graph

Model: TypeAlias = "str | os.PathLike[str] | bytes | Graph"


class OptionKeywords(TypedDict, total=False):
    """The fields of `NetworkOptions`, as keywords."""

    backends: Sequence[str]
    hints: Mapping[str, str]
    precision: Precision | None
    fusion: bool
    winograd: bool
    shapes: Sequence[Mapping[str, Shape]]
    max_batch: int | None
    signature: str | None
    devices: Sequence[str]
    processing: Mapping[str, Any]
    state: Mapping[str, str] | Literal["auto"] | None
    initial_state: Mapping[str, Array]
    sequence_idle_seconds: float | None


class Client:
    """Made by `clinfer.connect`. Threads can share it. Closing it releases its imports and device memory."""

    def __init__(self, api: RuntimeApi) -> None:
        self._state = ClientState(api)

    def load_network(
        self,
        model: Model,
        *,
        name: str | None = None,
        progress: Progress | bool = False,
        **options: Unpack[OptionKeywords],
    ) -> Network:
        """Load a file, its bytes or a `Graph`, replacing any network of that name.

        The name defaults to the file's stem, or else follows from the model and the options.
        `progress` is a function to call, or True for a bar on the terminal.
        """
        name, source, chosen = _describe_load(model, name, options)
        load = self._state.api.load
        with progress_bar() if progress is True else nullcontext(progress or None) as report:
            return Network(self._state, _with_weights(source, lambda m: load(name, m, chosen, report)))

    def validate_network(self, model: Model, **options: Unpack[OptionKeywords]) -> NetworkInfo:
        """What `load_network` would do: placement, reasons for fallback and memory. Loads nothing."""
        name, source, chosen = _describe_load(model, None, options)
        return _with_weights(source, lambda m: self._state.api.validate(name, m, chosen))

    def reload_network(self, name: str) -> Network:
        """Have the server load a model, with its settings, from the paths that it was started with."""
        return Network(self._state, self._state.api.reload(name))

    def network(self, name: str) -> Network:
        """A network that is already loaded."""
        return Network(self._state, self._state.api.describe(name))

    def networks(self) -> list[Network]:
        return [Network(self._state, info) for info in self._state.api.networks()]

    def load_failures(self) -> dict[str, str]:
        """The models under the server's paths whose last load failed, and why."""
        return dict(sorted(self._state.api.load_failures().items()))

    @staticmethod
    def shared_tensor(shape: Sequence[int], dtype: DTypeLike) -> SharedTensor:
        """A zero-filled tensor that can be imported."""
        return allocate([(shape, dtype)])[0]

    @staticmethod
    def shared_memory(size: int) -> SharedMemory:
        """A block of bytes from which to cut several tensors, such as the slots of a ring."""
        return SharedMemory(size)

    @staticmethod
    def named_memory(name: str) -> SharedMemory:
        """An existing POSIX segment, such as a `multiprocessing.shared_memory` block, to cut tensors from."""
        return NamedMemory(name)

    @staticmethod
    def dma_buf(descriptor: int) -> DmaBuf:
        """An existing dma-buf, such as a camera's or a video decoder's frame, to cut tensors from."""
        return DmaBuf(descriptor)

    def close(self) -> None:
        self._state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _describe_load(
    model: Model, name: str | None, given: OptionKeywords
) -> tuple[str, Path | bytes, NetworkOptions]:
    if unknown := given.keys() - OptionKeywords.__optional_keys__:
        raise InvalidArgumentError(
            f"unknown options {sorted(unknown)}; there are {[*OptionKeywords.__annotations__]}"
        )
    if isinstance(given.get("backends"), str):
        raise InvalidArgumentError(f"backends is a list: write backends=[{given['backends']!r}]")
    if isinstance(given.get("shapes"), Mapping):
        raise InvalidArgumentError(f"shapes is a list: write shapes=[{given['shapes']!r}]")
    if not isinstance(given.get("signature"), str | None):
        raise InvalidArgumentError(f"signature is a name, got {given['signature']!r}")
    _check_state(given)
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        default = path.resolve().name if path.is_dir() else path.stem
        return default if name is None else name, path, NetworkOptions(**given)
    if not isinstance(model, bytes):
        if not hasattr(model, "to_onnx"):
            raise InvalidArgumentError(f"a model is a path, bytes or a clinfer.Graph, got {type(model)}")
        given["hints"] = {**model.hints, **given.get("hints", {})}
        model = model.to_onnx()
    options = NetworkOptions(**given)
    if name is None:
        digest = hashlib.sha256(model)
        for part in (repr(options).encode(), *(array.tobytes() for array in options.initial_state.values())):
            digest.update(part)
        name = f"network-{digest.hexdigest()[:12]}"
    return name, model, options


def _check_state(given: OptionKeywords) -> None:
    state = given.get("state")
    if not (state is None or isinstance(state, Mapping) or state == "auto"):
        raise InvalidArgumentError(f"state is 'auto', or a dict of inputs and their outputs; got {state!r}")
    if state is None and (given.get("initial_state") or given.get("sequence_idle_seconds")):
        raise InvalidArgumentError("initial_state and sequence_idle_seconds need state= too")
    if initial := given.get("initial_state"):
        if not isinstance(initial, Mapping):
            raise InvalidArgumentError("initial_state is a dict of arrays, by the names of inputs")
        arrays = {name: np.asarray(value) for name, value in initial.items()}
        given["initial_state"] = {
            name: x.astype(x.dtype.newbyteorder("="), "C") for name, x in arrays.items()
        }


def _with_weights(model: Path | bytes, send: Callable[[Path | bytes], NetworkInfo]) -> NetworkInfo:
    """Only parsing shows whether weights are in other files. The server does that anyway, so it is asked."""
    try:
        return send(model)
    except ExternalWeightsError:
        if isinstance(model, bytes):
            raise
    from clinfer.building.onnx_file import as_one_file  # seldom needed

    return send(as_one_file(model))
