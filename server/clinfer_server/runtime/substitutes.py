"""Fallback for one request: a stage that refuses it is split again, with the node on its next backend.

The request goes on from that stage, so nothing runs twice however many nodes fall back. Other requests
keep the stages that they had.
"""

import threading
from collections import Counter
from collections.abc import Callable

from clinfer_server.backends.protocol import NodeRefusedError
from clinfer_server.backends.run_slot import slot_released
from clinfer_server.runtime.placement import Placement
from clinfer_server.runtime.stage import Stage

Visit = Callable[[Stage, bool], object]
"""Runs a stage, and is told whether it is the last."""

_Refusal = tuple[Stage, str]
"""A stage, and the name of the node that it refused."""

_KEPT_ROUTES = 4
"""A route is the refusals that one request met. Its substitutes hold at most one copy of the weights."""


class Substitutes:
    def __init__(self) -> None:
        self._placements: dict[_Refusal, Placement] = {}
        self._routes: list[list[_Refusal]] = []
        """The latest last."""
        self._users: Counter[_Refusal] = Counter()
        """Requests that are running, and kept routes."""
        self._lock = threading.Lock()
        self._placing = threading.Lock()

    @property
    def stages(self) -> list[Stage]:
        return [stage for placement in self._placements.copy().values() for stage in placement.stages]

    def walk(self, placement: Placement, visit: Visit) -> None:
        """Visit the stages in order, and in the place of one that refuses, its substitutes."""
        pending = [(placement, stage) for stage in reversed(placement.stages)]
        route: list[_Refusal] = []
        try:
            while pending:
                placement, stage = pending.pop()
                try:
                    visit(stage, not pending)
                except NodeRefusedError as error:
                    route.append(refusal := (stage, error.node))
                    with self._lock:
                        self._users[refusal] += 1
                    substitute = self._placements.get(refusal) or self._place(placement, stage, error)
                    pending += ((substitute, each) for each in reversed(substitute.stages))
        finally:
            if route:
                self._keep(route)

    def close(self) -> None:
        while self._routes:
            self._release(self._routes.pop())

    def _place(self, placement: Placement, stage: Stage, error: NodeRefusedError) -> Placement:
        refusal = stage, error.node
        with slot_released(self._placing):
            if refusal not in self._placements:
                recipe = placement.avoiding(error)
                self._placements[refusal] = Placement(recipe, stage.graph, placement.made_on)
        return self._placements[refusal]

    def _keep(self, route: list[_Refusal]) -> None:
        with self._lock:
            if route in self._routes:
                self._routes.remove(route)
                self._release(route)
            self._routes.append(route)
            if len(self._routes) > _KEPT_ROUTES:
                self._release(self._routes.pop(0))

    def _release(self, route: list[_Refusal]) -> None:
        for refusal in route:
            self._users[refusal] -= 1
            if not self._users[refusal]:
                del self._users[refusal]
                if placement := self._placements.pop(refusal, None):
                    placement.close()
