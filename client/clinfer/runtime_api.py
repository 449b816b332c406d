"""All that `Client` and `Network` need from a runtime, be it a server's or one in this process."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

from clinfer.descriptions import Direction, Import, NetworkInfo, NetworkOptions, Shape
from clinfer.errors import CancelledError, InvalidArgumentError
from clinfer.profile import Profile
from clinfer.retention import Retention
from clinfer.shared_memory import SharedTensor
from clinfer.tensor_info import Array, TensorInfo

Outputs: TypeAlias = dict[str, Array]

Operand: TypeAlias = Array | SharedTensor | str
"""An array, shared memory to import for one call, or the id of an import or a device tensor."""

Progress: TypeAlias = Callable[[Literal["upload", "compile"], int, int], None]
"""Told the stage of a load, how many of its bytes or kernels are done, and how many there are."""


class Pending(Future[Outputs]):
    """A run's future. It can be cancelled until the result has arrived."""

    _is_committed: bool | None = None

    def commit(self) -> bool:
        """False if it was cancelled. From now on it cannot be."""
        if self._is_committed is None:
            self._is_committed = self.set_running_or_notify_cancel()
        return self._is_committed


class PreparedCall(Protocol):
    def __call__(self, timeout: float | None, future: Pending | None, /) -> Outputs:
        """Run once, wait, and return the outputs that were not bound. Thread-safe.

        If `future` is cancelled, nobody waits for the result any more.
        """


class RuntimeApi(Protocol):
    def load(
        self, name: str, model: Path | bytes, options: NetworkOptions, progress: Progress | None
    ) -> NetworkInfo: ...

    def validate(self, name: str, model: Path | bytes, options: NetworkOptions) -> NetworkInfo: ...

    def reload(self, network: str) -> NetworkInfo: ...

    def unload(self, network: str) -> None: ...

    def networks(self) -> Sequence[NetworkInfo]: ...

    def load_failures(self) -> Mapping[str, str]: ...

    def describe(self, network: str) -> NetworkInfo: ...

    def output_infos(self, network: str, shapes: Mapping[str, Shape]) -> Sequence[TensorInfo]:
        """The outputs for these input shapes. Only sizes that depend on the data are open."""

    def import_tensors(
        self, network: str, direction: Direction, tensors: Mapping[str, SharedTensor | Array]
    ) -> dict[str, Import]: ...

    def clear_imported(self, ids: Sequence[str], *, wait: bool = True) -> None:
        """With `wait`, no run is writing their memory when this returns."""

    def prepare(
        self,
        network: str,
        inputs: Mapping[str, Operand],
        outputs: Mapping[str, Operand],
        retention: Retention | None = None,
    ) -> PreparedCall:
        """Input arrays are C-contiguous and in native byte order. Output arrays are filled.

        The call returns a `KeptTensor` for each output that is kept.
        """

    def session(self, *, wait: bool = True) -> str:
        """The id of this client's session. Without `wait`, it is empty if that has yet to be opened."""

    def read_tensor(self, tensor_id: str) -> Array: ...

    def release(self, ids: Sequence[str]) -> None:
        """Free device tensors and sequences."""

    def warm_up(self, network: str, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        """Do the first run's one-time work on dummy inputs. The imports' contents stay as they are."""

    def set_profiling(self, network: str, enabled: bool) -> None: ...

    def profile(self, network: str) -> Profile: ...

    def check_usable(self) -> None:
        """Raise UnavailableError if the client is closed, or was made before a fork."""

    def close(self) -> None: ...


def deliver(results: Outputs, destinations: Mapping[str, Array], future: Pending | None) -> None:
    """Move results into the caller's own arrays, which after a cancellation may hold later results."""
    if future and not future.commit():
        raise CancelledError("the request was cancelled")
    for name, destination in destinations.items():
        if name not in results:
            raise InvalidArgumentError(f"the network has no output {name!r}; it has {list(results)}")
        result = results.pop(name)
        if (destination.dtype.newbyteorder("="), destination.shape) != (result.dtype, result.shape):
            raise InvalidArgumentError(
                f"output {name!r}: expected {result.dtype} {list(result.shape)}, "
                f"got an array of {destination.dtype} {list(destination.shape)}"
            )
        destination[...] = result
