"""Fallback for one request: a stage that refuses it is split again, with the node on its next backend.

The request goes on from that stage, so nothing runs twice however many nodes fall back. Other requests
keep the stages that they had.
"""

import threading
from collections import Counter
from collections.abc import Callable

from clinfer_server.backends.coroutines import check_may_block
from clinfer_server.backends.protocol import NodeRefusedError, PartRefusedError
from clinfer_server.backends.run_slot import slot_released
from clinfer_server.runtime.placement import Placement
from clinfer_server.runtime.stage import Stage

Visit = Callable[[Stage, bool], object]
"""Runs a stage, and is told whether it is the last."""

_RefusalKey = tuple[Stage, str | None]
"""A stage, and the name of the node that it refused, or None if it refused them all."""

_KEPT_PATHS = 4
"""A path is the refusals that one request met. Its replacements hold at most one copy of the weights."""


class RequestFallback:
    def __init__(self) -> None:
        self._placements: dict[_RefusalKey, Placement] = {}
        self._paths: list[list[_RefusalKey]] = []
        """The most recently used last."""
        self._users: Counter[_RefusalKey] = Counter()
        """Reference counts: running requests, and kept paths."""
        self._lock = threading.Lock()
        self._placing = threading.Lock()

    @property
    def stages(self) -> list[Stage]:
        return [stage for placement in self._placements.copy().values() for stage in placement.stages]

    def walk(self, placement: Placement, visit: Visit) -> None:
        """Visit the stages in order, and instead of one that refuses, those that replace it."""
        pending = [(placement, stage) for stage in reversed(placement.stages)]
        path: list[_RefusalKey] = []
        try:
            while pending:
                placement, stage = pending.pop()
                try:
                    visit(stage, not pending)
                except NodeRefusedError as error:
                    check_may_block()  # another backend has a worker to wait for
                    path.append(refusal := _key(stage, error))
                    with self._lock:
                        self._users[refusal] += 1
                    replacement = self._placements.get(refusal) or self._place(placement, stage, error)
                    pending += ((replacement, each) for each in reversed(replacement.stages))
        finally:
            if path:
                self._keep(path)

    def close(self) -> None:
        while self._paths:
            self._release(self._paths.pop())

    def _place(self, placement: Placement, stage: Stage, error: NodeRefusedError) -> Placement:
        refusal = _key(stage, error)
        with slot_released(self._placing):
            if refusal not in self._placements:
                spec = placement.avoiding(error) if refusal[1] else placement.preferring_cpu(stage)
                self._placements[refusal] = Placement(spec, stage.graph, placement.made_on)
        return self._placements[refusal]

    def _keep(self, path: list[_RefusalKey]) -> None:
        with self._lock:
            if path in self._paths:
                self._paths.remove(path)
                self._release(path)
            self._paths.append(path)
            if len(self._paths) > _KEPT_PATHS:
                self._release(self._paths.pop(0))

    def _release(self, path: list[_RefusalKey]) -> None:
        for refusal in path:
            self._users[refusal] -= 1
            if not self._users[refusal]:
                del self._users[refusal]
                if placement := self._placements.pop(refusal, None):
                    placement.close()


def _key(stage: Stage, error: NodeRefusedError) -> _RefusalKey:
    return stage, None if isinstance(error, PartRefusedError) else error.node
