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
_STEPS_OF_TEMPLATES = 1 << 15
_FEWEST_KEPT = 4


class PlanCache(Generic[P]):
    """It has a fixed set of templates, so finding a plan never waits for a compile."""

    def __init__(
        self,
        lay_out: Callable[[CompiledTemplate, Values, Sequence[Array]], P],
        templates: Sequence[CompiledTemplate] = (),
    ) -> None:
        self._lay_out = lay_out
        self.templates = sorted(templates, key=lambda each: each.template.is_exact)
        """The general ones, then the exact ones, each from the oldest."""
        self._general: list[CompiledTemplate] = []
        self._exact: dict[Hashable, list[CompiledTemplate]] = {}
        for each in reversed(self.templates):
            shapes = each.template.conditions.shapes
            (self._exact.setdefault(shapes, []) if each.template.is_exact else self._general).append(each)
        self._deciding = sorted({i for each in templates for i in each.template.conditions.deciding})
        self._by_request: dict[Hashable, P] = {}
        self._by_sizes: dict[tuple[CompiledTemplate, Hashable], P] = {}
        """Requests that differ only in values that lead to the same sizes and branches share a plan."""
        self._lock = threading.Lock()

    def get(self, inputs: Sequence[Array]) -> P | None:
        """The plan, if it can be had with no copy of the inputs, whose values may be changing."""
        plan = self._by_request.get(self._key(inputs))
        return plan if plan or self._deciding else self.find(inputs, exact=False)

    def find(self, inputs: Sequence[Array], *, exact: bool) -> P | None:
        """The plan, if a template holds for the inputs. Their deciding values must not change meanwhile.

        An exact template comes first, then the general one that was tiled for the nearest example.
        """
        shapes = tuple([array.shape for array in inputs])
        general = () if exact else sorted(self._general, key=lambda each: each.template.distance(inputs))
        for compiled in (*self._exact.get(shapes, ()), *general):
            conditions = compiled.template.conditions
            if (values := conditions.match(inputs)) is not None:
                key = compiled, (*shapes, *[ix.evaluate(size, values) for size in conditions.derived])
                plan = self._by_sizes.get(key) or self._lay_out(compiled, values, inputs)
                with self._lock:
                    return _keep(self._by_request, self._key(inputs), _keep(self._by_sizes, key, plan))
        return None

    def is_steady(self, compiled: CompiledTemplate) -> bool:
        """Whether the template has met one set of sizes only, apart from that of the warm-up."""
        with self._lock:
            return sum(key[0] is compiled for key in self._by_sizes) <= 2

    def adding(self, compiled: CompiledTemplate) -> "PlanCache[P]":
        """A cache with one more template. Old ones make room, except the first general one."""
        kept = list(self.templates)
        room = max(_FEWEST_KEPT, _STEPS_OF_TEMPLATES // (len(compiled.template.steps) + 1))
        while len(kept) >= min(room, MAX_TEMPLATES):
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


def _keep(plans: dict[K, P], key: K, plan: P) -> P:
    """The plan that is now under the key, as the newest. The oldest make room."""
    plan = plans.pop(key, plan)
    while len(plans) >= MAX_PLANS:
        del plans[next(iter(plans))]
    plans[key] = plan
    return plan
