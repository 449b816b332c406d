"""One network's sequences: the order of their steps, the state that each step starts from, and their ends."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from clinfer.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from clinfer.retention import Step
from clinfer_server.runtime.memory.device_tensors import DeviceTensor
from clinfer_server.runtime.state.cache_pool import CachePool, Extent

_MOST_WAITING = 256
"""Steps of one sequence."""
_LONGEST_ID = 200


class Version(NamedTuple):
    """The state after some step. No later step changes it: caches are only appended to."""

    number: int = 0
    """That step's, or 0 before any."""
    length: int = 0
    """The entries in each cache."""
    tensors: Mapping[str, DeviceTensor] = {}
    """By input. One that is missing has its initial value."""


_INITIAL = Version()


@dataclass(eq=False, slots=True)
class Sequence:
    """Its versions belong to the step whose turn it is."""

    id: Hashable
    session: str
    current: Version = _INITIAL
    previous: Version = _INITIAL
    """What to go back to, if the caller never saw the last step succeed."""
    latest: int = 0
    """The highest number that a step had."""
    extent: Extent = field(default_factory=Extent)
    idle_since: float | None = None
    """None during a step."""
    waiting: deque[Callable[[], object]] = field(default_factory=deque)
    is_closed: bool = False

    def base_of(self, step: Step) -> Version:
        """The version that the step starts from. Any later one is dropped, as the step may overwrite it."""
        if step.number and (step.number < self.latest or step.number <= step.after):
            raise InvalidArgumentError(f"step {step.number} of the sequence comes after a later one")
        if step.starts:
            base = _INITIAL
        elif step.number:
            base = self.current if self.current.number == step.after else self.previous
        else:
            base = self.current
        if not step.starts and (base is _INITIAL or (step.number and base.number != step.after)):
            raise lost(step)
        self.current, self.previous, self.latest = base, _INITIAL, max(self.latest, step.number)
        return base

    def commit(self, step: Step, length: int, tensors: Mapping[str, DeviceTensor]) -> None:
        self.previous = self.current if step.number and not step.ends else _INITIAL
        self.current = _INITIAL if step.ends else Version(step.number, length, tensors)
        self.latest = 0 if step.ends else self.latest


def lost(step: Step) -> NotFoundError:
    return NotFoundError(
        f"sequence {str(step.sequence)[:_LONGEST_ID]!r} is unknown: it was never started, has ended or was "
        "idle for too long, its network was loaded again, or the server restarted; start a new sequence"
    )


class SequenceTable:
    def __init__(self, limit: int, idle_seconds: float, pool: CachePool | None) -> None:
        self._limit, self._idle_seconds, self._pool = limit, idle_seconds, pool
        self._sequences: dict[Hashable, Sequence] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def carried_bytes(self) -> int:
        versions = (each.current for each in self._sequences.copy().values())
        return sum(tensor.nbytes for version in versions for tensor in version.tensors.values())

    def enter(self, step: Step, session: str, later: Callable[[Sequence], object]) -> Sequence | None:
        """The sequence, if it is the step's turn. If not, `later` gets it then. Either way, call `leave`."""
        with self._lock:
            sequence = self._sequences.get(step.sequence)
            if sequence and self._has_expired(sequence, monotonic()):
                self._close(sequence)
                sequence = None
            if sequence is None:
                sequence = self._add(step, session)
            elif sequence.idle_since is None:
                if len(sequence.waiting) >= _MOST_WAITING:
                    raise ResourceExhaustedError(
                        f"{_MOST_WAITING} steps of the sequence are waiting, the limit"
                    )
                sequence.waiting.append(lambda: later(sequence))
                return None
            sequence.idle_since = None
            return sequence

    def leave(self, sequence: Sequence) -> None:
        with self._lock:
            following = sequence.waiting.popleft() if sequence.waiting else None
            if not following:
                sequence.idle_since = monotonic()
                if sequence.is_closed or (sequence.current is _INITIAL and not sequence.latest):
                    self._close(sequence)
        if following:
            following()

    def close(self, sequence_id: Hashable) -> None:
        """Steps that have arrived still run."""
        with self._lock:
            if sequence := self._sequences.get(sequence_id):
                self._close(sequence)

    def close_session(self, session: str) -> None:
        self._close_where(lambda sequence: sequence.session == session)

    def close_idle(self) -> None:
        now = monotonic()
        self._close_where(lambda sequence: self._has_expired(sequence, now))

    def close_all(self) -> None:
        self._close_where(lambda _: True)

    def _add(self, step: Step, session: str) -> Sequence:
        if not step.starts:
            raise lost(step)
        if not 0 < len(str(step.sequence)) <= _LONGEST_ID:
            raise InvalidArgumentError(f"a sequence's id has 1 to {_LONGEST_ID} characters")
        if len(self._sequences) >= self._limit:
            raise ResourceExhaustedError(f"the network has {self._limit} sequences, the limit; close some")
        sequence = self._sequences[step.sequence] = Sequence(step.sequence, session)
        return sequence

    def _has_expired(self, sequence: Sequence, now: float) -> bool:
        return sequence.idle_since is not None and now - sequence.idle_since > self._idle_seconds

    def _close_where(self, chosen: Callable[[Sequence], bool]) -> None:
        with self._lock:
            for sequence in list(filter(chosen, self._sequences.values())):
                self._close(sequence)

    def _close(self, sequence: Sequence) -> None:
        """With the lock held. One that is in a step is freed when that leaves."""
        if not sequence.is_closed:
            del self._sequences[sequence.id]
            sequence.is_closed = True
        if sequence.idle_since is not None:
            sequence.current = sequence.previous = _INITIAL
            if self._pool:
                self._pool.free(sequence.extent)
