"""The plan cache: bounded, and keyed by a request's shapes and by the values that decide a shape."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.derived import MAX_HOST_ELEMENTS
from clinfer_server.backends.opencl.compiler.ir.index import Values
from clinfer_server.backends.opencl.execution.templates import CompiledTemplate

K = TypeVar("K")
P = TypeVar("P")

MAX_PLANS = 256
MAX_TEMPLATES = 64
# Memory grows with the steps, of which an unrolled layer has thousands, so fewer long ones are kept.
_STEPS_OF_PLANS = 1 << 17
_STEPS_OF_TEMPLATES = 1 << 15
_FEWEST_KEPT = 4


class PlanCache(Generic[P]):
    """It has a fixed set of templates, so finding a plan never waits for a compile."""

    def __init__(
        self,
        lay_out: Callable[[CompiledTemplate, Values, Sequence[Array]], P],
        templates: Sequence[CompiledTemplate] = (),
    ) -> None:
        """Exact templates go last, where they are looked for first."""
        self._lay_out = lay_out
        self.templates = sorted(templates, key=lambda each: each.template.is_exact)
        self._deciding = sorted({i for each in templates for i in each.template.conditions.deciding})
        self._by_request: dict[Hashable, P] = {}
        self._by_sizes: dict[tuple[CompiledTemplate, Hashable], P] = {}
        """Requests that differ only in values that lead to the same sizes and branches share a plan."""
        self._lock = threading.Lock()

    def get(self, inputs: Sequence[Array]) -> P | None:
        """The plan, if a recent request had the same shapes and deciding values."""
        return self._by_request.get(self._key(inputs))

    def find(self, inputs: Sequence[Array], *, exact: bool) -> P | None:
        """The plan, if a template holds for the inputs. Their values must not change meanwhile."""
        for compiled in reversed(self.templates):
            conditions = compiled.template.conditions
            if (compiled.template.is_exact or not exact) and (values := conditions.match(inputs)) is not None:
                sizes = (*(x.shape for x in inputs), *(ix.evaluate(n, values) for n in conditions.derived))
                plan = self._by_sizes.get((compiled, sizes)) or self._lay_out(compiled, values, inputs)
                room = _room(compiled, _STEPS_OF_PLANS, MAX_PLANS)
                with self._lock:
                    plan = _keep(self._by_sizes, (compiled, sizes), plan, room)
                    return _keep(self._by_request, self._key(inputs), plan, room)
        return None

    def is_steady(self, compiled: CompiledTemplate) -> bool:
        """Whether the template has met one set of sizes only, apart from that of the warm-up."""
        with self._lock:
            return sum(key[0] is compiled for key in self._by_sizes) <= 2

    def adding(self, compiled: CompiledTemplate) -> "PlanCache[P]":
        """A cache with one more template. Old ones make room, except the first general one."""
        kept = list(self.templates)
        while len(kept) >= _room(compiled, _STEPS_OF_TEMPLATES, MAX_TEMPLATES):
            del kept[1]
        cache = PlanCache(self._lay_out, [*kept, compiled])
        with self._lock:
            cache._by_sizes = {key: plan for key, plan in self._by_sizes.items() if key[0] in kept}
        return cache

    def _key(self, inputs: Sequence[Array]) -> Hashable:
        key: list[Hashable] = [array.shape for array in inputs]
        for position in self._deciding:
            array = inputs[position]
            key.append(array.size <= MAX_HOST_ELEMENTS and array.tobytes())
        return tuple(key)


def _room(compiled: CompiledTemplate, steps: int, most: int) -> int:
    return min(most, max(_FEWEST_KEPT, steps // (len(compiled.template.steps) + 1)))


def _keep(plans: dict[K, P], key: K, plan: P, room: int) -> P:
    """The plan that is now under the key, as the newest. The oldest make room."""
    plan = plans.pop(key, plan)
    while len(plans) >= room:
        del plans[next(iter(plans))]
    plans[key] = plan
    return plan
