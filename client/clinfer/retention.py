"""What a request asks a runtime to hold beyond it: outputs on the device, and a sequence's state."""

from typing import NamedTuple

from clinfer.descriptions import Shape
from clinfer.tensor_info import DType


class Step(NamedTuple):
    """A request's place in a sequence."""

    sequence: str | int
    number: int = 0
    """It counts the caller's attempts from 1. With 0, the step follows whichever last succeeded."""
    after: int = 0
    """The number of the last step that the caller saw succeed, so one that it gave up on is undone."""
    starts: bool = False
    ends: bool = False


class Retention(NamedTuple):
    keep: tuple[str, ...] = ()
    """The outputs to leave on the device."""
    step: Step | None = None
    session: str = ""
    """What those and a new sequence end with. Without one, they end when they have been idle."""
    release: tuple[str, ...] = ()
    """Device tensors and sequences that the caller has finished with."""


class KeptTensor(NamedTuple):
    """What a reply has in place of an output that was kept."""

    id: str
    dtype: DType
    shape: Shape
