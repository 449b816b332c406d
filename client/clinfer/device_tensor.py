"""An output that was left on the device."""

import weakref
from typing import Self

from clinfer.client_state import ClientState
from clinfer.retention import KeptTensor
from clinfer.tensor_info import Array


class DeviceTensorBase:
    """What the blocking and the asyncio forms share. Dropping one releases it at a later request."""

    def __init__(self, state: ClientState, kept: KeptTensor) -> None:
        self.id, self.dtype, self.shape = kept
        self._state = state
        self._abandon = weakref.finalize(self, state.unused.append, kept.id)

    def __repr__(self) -> str:
        return f"<clinfer device tensor, {self.dtype} {list(self.shape)}>"

    def _release(self) -> None:
        if self._abandon.detach():
            self._state.release(self.id)


class DeviceTensor(DeviceTensorBase):
    """Made by `run(..., keep=...)`. It never changes, and any network of that server takes it as an input."""

    def numpy(self) -> Array:
        """A copy of its values."""
        return self._state.api.read_tensor(self.id)

    def release(self) -> None:
        """Free its memory, once the runs that were given it have ended."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
