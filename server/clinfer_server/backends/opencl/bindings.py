"""A lane's kernel objects, with a record of their arguments, so that only what changes is set again."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import pyopencl as cl

from clinfer_server.backends.opencl.context import Context
from clinfer_server.backends.opencl.launches import Launcher, Launchers
from clinfer_server.backends.opencl.proxy import Memory
from clinfer_server.backends.opencl.template import Call, Calls, Template
from clinfer_server.backends.opencl.weights import Weights
from clinfer_server.backends.protocol import Outline

_RESIZES_WORTH_A_BINDING = 8
_MOST_OWN_BINDINGS = 32


@dataclass(frozen=True, eq=False)
class Compiled:
    template: Template
    context: Context
    launchers: Launchers


@dataclass(frozen=True, eq=False)
class Sized:
    """A compiled template, for one set of shapes."""

    compiled: Compiled
    outline: Outline
    calls: Calls


class Binding:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.calls: Calls | None = None
        self._pointed: dict[int, Memory] = {}

    def resize(self, sized: Sized) -> None:
        self.calls = None
        self.launcher.bind([Call(*fields) for fields in sized.calls], sized.outline.workloads)
        self.calls = sized.calls

    def point(self, slot: int, memory: Memory) -> None:
        if self._pointed.get(slot) is not memory:
            self.launcher.point(slot, memory.buffer)
            self._pointed[slot] = memory


class Bindings:
    """A template's shapes share one binding. A shape that keeps coming back, as batches do, gets its own."""

    def __init__(self, weights: Weights, first_slab: int) -> None:
        self._weights, self._first_slab = weights, first_slab
        self._shared: WeakKeyDictionary[Compiled, Binding] = WeakKeyDictionary()
        self._own: WeakKeyDictionary[Sized, Binding] = WeakKeyDictionary()
        self._resizes: WeakKeyDictionary[Sized, int] = WeakKeyDictionary()

    def take(self, sized: Sized, queue: cl.CommandQueue) -> Binding:
        binding = self._own.get(sized) or self._shared.get(sized.compiled)
        if binding is None:
            binding = self._shared[sized.compiled] = self._new(sized, queue)
        elif binding.calls is not sized.calls:
            resizes = self._resizes[sized] = self._resizes.get(sized, 0) + 1
            if resizes >= _RESIZES_WORTH_A_BINDING and len(self._own) < _MOST_OWN_BINDINGS:
                binding = self._own[sized] = self._new(sized, queue)
            else:
                binding.resize(sized)
        return binding

    def _new(self, sized: Sized, queue: cl.CommandQueue) -> Binding:
        binding = Binding(sized.compiled.launchers(queue))
        binding.resize(sized)
        for slot, slab in enumerate(self._weights.slabs, self._first_slab):
            binding.launcher.point(slot, slab)
        return binding
