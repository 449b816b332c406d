"""The IR's tensors: the few kinds that every operator is lowered to.

A View costs nothing: reading it is reading its definition. A Map, Reduce, Matmul or Update is computed
by a kernel, which it may share with its neighbours.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size, Variable
from clinfer_server.graph import Node
from clinfer_server.graph.pages import content_key

Axes = tuple[Variable, ...]
Order = tuple[int, ...]
"""A tensor's axes as they lie in memory, the slowest first."""

_LARGE_WEIGHTS = 1 << 16


class Refusal(Exception):
    """The operator is valid, but this backend has no kernel for this use of it."""


def axes_of(shape: Iterable[Size]) -> Axes:
    return tuple(Variable(ix.extent(size)) for size in shape)


def index_of(axes: Axes) -> Shape:
    return tuple(axis.index for axis in axes)


class Tensor:
    """A shape, a type and a memory order. Indexing one gives the expression for an element."""

    node: Node | None = None
    """The node that it was made for."""
    is_auxiliary = False
    """Whether it only prepares an operand for another tensor's kernel."""
    is_anchor = False
    """Whether it needs loops of its own, and so always starts a kernel."""
    rounds_products = False
    """Whether it feeds a discontinuous operator, and so must not use fused multiply-adds."""
    method = ""
    """How it is computed, for people to read."""

    def __init__(self, shape: Iterable[Size], dtype: DTypeLike) -> None:
        self.shape = tuple(map(ix.extent, shape))
        self.dtype = np.dtype(dtype)
        self.rank = len(self.shape)
        self.size = ix.product(self.shape)
        self.order: Order = tuple(range(self.rank))
        self.serial: float = next(ix.serials)  # a tensor is made after its sources

    def __getstate__(self) -> dict[str, Any]:
        """The host may evaluate a tensor in another process, which needs nothing of the graph."""
        return {name: value for name, value in vars(self).items() if name != "node"}

    def __getitem__(self, index: Sequence[Size]) -> Expr:
        return self.load(index, ex.TRUE)

    def load(self, index: Sequence[Size], mask: Expr) -> Expr:
        """The element, or zero where the mask does not hold."""
        if mask is ex.FALSE or self.size == 0:
            return ex.literal(0, self.dtype)
        return Expr("load", ex.working_type(self.dtype), self, mask, *index)

    def address(self, index: Sequence[Size]) -> Size:
        return ix.flatten([index[axis] for axis in self.order], [self.shape[axis] for axis in self.order])

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()

    @property
    def operations(self) -> int:
        """The arithmetic for each element."""
        parts = list(ex.walk(*self.expressions))
        options = max((len(part.args) - 1 for part in parts if part.op == "choose"), default=1)
        return sum(part.op in ex.OPERATIONS and part.dtype != ex.BOOL for part in parts) // options

    @property
    def flops(self) -> Size:
        """The arithmetic for the whole tensor."""
        return self.size * self.operations

    @cached_property
    def sources(self) -> list["Tensor"]:
        """The stored tensors that it is made from."""
        return list(dict.fromkeys(load.tensor for load in ex.loads_in(*self.expressions)))


class Input(Tensor):
    """An input of the graph. Lowering sees the shape and values of `example`."""

    def __init__(self, shape: Iterable[Size], example: Array) -> None:
        super().__init__(shape, example.dtype)
        self.example = example
        self.decides_plan = False


class Constant(Tensor):
    """Weights. `key` names the contents, so that plans share one copy and `make` seldom runs."""

    def __init__(
        self, key: Hashable, shape: Iterable[int], dtype: DTypeLike, make: Callable[[], Array]
    ) -> None:
        super().__init__(shape, dtype)
        self.key = key
        self.make = make

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant.of, (self.make(), self.key)

    @classmethod
    def of(cls, array: Array, key: Hashable = None) -> "Constant":
        return cls(
            key or (array.dtype.str, array.shape, array.tobytes()), array.shape, array.dtype, lambda: array
        )

    @classmethod
    def borrowed(cls, array: Array, name: str) -> "Constant":
        """A weak reference to the graph's array: the IR has cycles, and must not pin the model's mapping."""
        key = name, content_key(array)  # two graphs of a network may give one name to different weights
        return cls(key, array.shape, array.dtype, cast(Callable[[], Array], weakref.ref(array)))

    @property
    def nbytes(self) -> int:
        return int(self.size) * self.dtype.itemsize

    @cached_property
    def contents(self) -> Hashable:
        """A key that leaves out name and shape, in which tied weights differ."""
        return content_key(self.make().reshape(-1))

    @cached_property
    def _is_uniform_mask(self) -> bool:
        return self.dtype == ex.BOOL and bool(self.make().all() or not self.make().any())

    def load(self, index: Sequence[Size], mask: Expr) -> Expr:
        fixed = (0,) * self.rank if self._is_uniform_mask else tuple(i for i in index if isinstance(i, int))
        if len(fixed) < self.rank or self.size == 0:
            return super().load(index, mask)
        inside = all(0 <= i < size for i, size in zip(fixed, self.shape, strict=True))
        return ex.where(mask, ex.literal(self.make()[fixed] if inside else 0, self.dtype), 0)


class Defined(Tensor):
    """A tensor whose element at `axes` is given by `expr`."""

    def __init__(self, axes: Axes, expr: Expr, dtype: DTypeLike | None = None) -> None:
        super().__init__((axis.extent for axis in axes), expr.dtype if dtype is None else dtype)
        self.axes = axes
        self.expr = expr

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.expr,)

    def at(self, index: Sequence[Size]) -> Expr:
        return ex.substitute(self.expr, dict(zip(self.axes, index, strict=True)))


class View(Defined):
    """A tensor that is never stored: its definition is inlined into each load."""

    def load(self, index: Sequence[Size], mask: Expr) -> Expr:
        return ex.masked(mask, self.at(index))


class Alias(NamedTuple):
    """The region of another tensor that a Map is stored in."""

    tensor: Tensor
    offsets: Shape


class Map(Defined):
    """A stored tensor with one expression for each element.

    `tile` gives, by axis, how many neighbouring elements one work-item computes, since they share loads.
    """

    alias: Alias | None = None

    def __init__(
        self,
        axes: Axes,
        expr: Expr,
        dtype: DTypeLike | None = None,
        *,
        order: Order | None = None,
        tile: dict[int, int] | None = None,
        is_anchor: bool = False,
        method: str = "",
    ) -> None:
        super().__init__(axes, expr, dtype)
        self.is_anchor = is_anchor
        self.order = memory_order(axes, expr) if order is None else order
        self.tile = tile or {}
        self.method = method


class Combiner(NamedTuple):
    """A reduction's associative operation and its identity."""

    combine: Callable[[Expr, Expr], Expr]
    identity: Expr


class Reduce(Defined):
    """`expr` combined over every value of `reduced`."""

    def __init__(self, axes: Axes, reduced: Axes, expr: Expr, combiner: Combiner, dtype: DTypeLike) -> None:
        super().__init__(axes, expr, dtype)
        self.order = memory_order(axes, expr)
        self.reduced = reduced
        self.combiner = combiner

    @property
    def flops(self) -> Size:
        return self.size * ix.count(self.reduced) * (1 + (self.operations > 0))


class WindowReduce(Reduce):
    """A reduction over a sliding window, in a kernel of its own where neighbours share their loads."""

    is_anchor = True
    method = "window"


class PackedDot(NamedTuple):
    """A dot product of two packs, which are 32 bits each: the types of their elements."""

    left: DType
    right: DType

    @property
    def length(self) -> int:
        """The elements in a pack."""
        return 4 // self.left.itemsize

    @property
    def is_int8(self) -> bool:
        return self.left.itemsize == 1

    @property
    def sum_type(self) -> DType:
        return ex.INT32 if self.is_int8 else ex.FLOAT32


class Matmul(Tensor):
    """The sum of `a * b` over the K axes: a matmul, whatever the indices of the two operands mean.

    Only `a` depends on `rows` (M) and only `b` on `columns` (N); both may depend on `batch`.
    With a `dot`, K counts packs, and each product is that dot product, with `b_zero` taken from each of
    the elements of `b`.
    """

    is_anchor = True

    def __init__(
        self,
        axes: Axes,
        k: Axes,
        columns: Axes,
        a: Expr,
        b: Expr,
        *,
        method: str,
        dot: PackedDot | None = None,
        b_zero: int = 0,
    ) -> None:
        super().__init__((axis.extent for axis in axes), dot.sum_type if dot else a.dtype)
        self.axes, self.k, self.columns = axes, k, columns
        self.batch = tuple(axis for axis in axes if axis in b.variables and axis not in columns)
        self.rows = tuple(axis for axis in axes if axis not in (*self.batch, *columns))
        self.order = tuple(sorted(self.order, key=lambda axis: axes[axis] in columns))
        self.a, self.b = a, b
        self.dot, self.b_zero = dot, b_zero
        self.method = method

    @property
    def factors(self) -> tuple[Expr, ...]:
        return self.a, self.b

    @property
    def has_large_weights(self) -> bool:
        """Whether `b` is a matrix of weights that is worth a matrix-vector kernel when there are few rows."""
        size = ix.count((*self.k, *self.columns))
        return (
            len(self.k) == 1
            and isinstance(size, int)
            and size >= _LARGE_WEIGHTS
            and reads_only_weights(self.b)
        )

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.factors

    @property
    def flops(self) -> Size:
        return self.size * ix.count(self.k) * 2 * (self.dot.length if self.dot else 1)


class Join(Tensor):
    """A concatenation, which needs no kernel: its parts are stored directly in it."""

    def __init__(self, shape: Iterable[Size], dtype: DTypeLike, parts: Sequence[tuple[Map, Shape]]) -> None:
        super().__init__(shape, dtype)
        self.parts = [part for part, _ in parts]
        self.order = max(self.parts, key=lambda part: ix.evaluate(part.size)).order
        for part, offsets in parts:
            part.alias = Alias(self, offsets)

    @cached_property
    def sources(self) -> list[Tensor]:
        return list(self.parts)


class InPlace(Join):
    """An input after a Map was stored in its own memory. What reads this runs after the store."""

    def __init__(self, memory: Input, part: Map, index: Shape, read: Size) -> None:
        Tensor.__init__(self, memory.shape, memory.dtype)
        self.memory, self.parts = memory, [part]
        self.index = index
        """Where each element of the part goes, in terms of the part's axes."""
        self.read = read
        """How many of its elements are read afterwards."""
        part.alias = Alias(self, (0,) * self.rank)


@dataclass(frozen=True)
class Assignment:
    """Where `condition` holds, the element at `index` becomes `value`."""

    index: Shape
    value: Expr
    condition: Expr = ex.TRUE
    is_atomic_max: bool = False
    """Whether it is an int32 atomic max, so that work-items may write the same element."""


class Update(Tensor):
    """A tensor that is written in steps, which may read what earlier steps wrote: a scatter or a scan.

    One work-item for each `parallel` position runs the `serial` loops in order, so different `parallel`
    positions must touch different elements. Without a `start`, the steps must write every element.
    """

    def __init__(
        self,
        shape: Iterable[Size],
        dtype: DTypeLike,
        *,
        start: Tensor | None,
        parallel: Iterable[Size],
        serial: Iterable[Size],
        step: Callable[[Tensor, Shape, Shape], Assignment],
    ) -> None:
        self.start = None if start is None else copy(start, order=tuple(range(start.rank)))
        super().__init__(shape, dtype)
        if self.start:
            self.start.alias = Alias(self, (0,) * self.rank)
        self.parallel, self.steps = axes_of(parallel), axes_of(serial)
        self.step = step(self, index_of(self.parallel), index_of(self.steps))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.step.value, self.step.condition, *map(ex.number, self.step.index)

    @property
    def flops(self) -> Size:
        return ix.count((*self.parallel, *self.steps)) * self.operations

    @cached_property
    def sources(self) -> list[Tensor]:
        sources = dict.fromkeys([self.start, *(load.tensor for load in ex.loads_in(*self.expressions))])
        return [source for source in sources if source not in (None, self)]


def memory_order(axes: Axes, expr: Expr) -> Order:
    """The order of axes in which the expression reads its main operand most nearly sequentially."""
    loads = [load for load in ex.loads_in(expr) if not isinstance(load.tensor, Constant)]
    if not loads:
        return tuple(range(len(axes)))
    main = max(loads, key=lambda load: (len(load.variables.intersection(axes)), load.tensor.serial))
    address = main.address
    distances = [_step_length(address, axis) for axis in axes]
    # An axis that the operand does not have stays outside the axis that follows it.
    for axis in reversed(range(len(axes))):
        distances[axis] = distances[axis] or (distances[axis + 1] if axis + 1 < len(axes) else 0)
    return tuple(sorted(range(len(axes)), key=lambda axis: (axes[axis].extent != 1, -distances[axis])))


def _step_length(address: Size, axis: Variable) -> int:
    """How far the address moves when it first moves along the axis; 0 if it never does."""
    if axis not in ix.variables_of(address):
        return 0
    assert isinstance(address, ix.Index)
    origin: ix.Values = {atom: 0 for atom in address.atoms if isinstance(atom, ex.Element)}
    origin |= dict.fromkeys(address.variables, 0)
    positions = (ix.evaluate(address, origin | {axis: step}) for step in (0, 1, 2, 4, 8, 16))
    try:
        start = next(positions)
        return next((abs(position - start) for position in positions if position != start), 0)
    except TypeError:  # a quotient of data
        return 0


def view(shape: Iterable[Size], element: Callable[[Shape], Expr], dtype: DTypeLike | None = None) -> View:
    axes = axes_of(shape)
    return View(axes, element(index_of(axes)), dtype)


def compute(
    shape: Iterable[Size], element: Callable[[Shape], Expr], dtype: DTypeLike | None = None
) -> Tensor:
    """A Map; or a View if only weights and sizes go into it, so that 8-bit weights are never widened."""
    axes = axes_of(shape)
    expr = element(index_of(axes))
    return View(axes, expr, dtype) if reads_only_weights(expr) else Map(axes, expr, dtype)


def copy(x: Tensor, *, order: Order | None = None) -> Map:
    axes = axes_of(x.shape)
    return Map(axes, x[index_of(axes)], x.dtype, order=order)


def materialised(x: Tensor) -> Tensor:
    """`x`, stored if it ends a chain of views whose index arithmetic has grown too costly to repeat."""
    parts = ex.walk(x.expr) if isinstance(x, View) else ()
    positions = (arg for part in parts for arg in part.args if isinstance(arg, ix.Index))
    return x if all(map(ix.is_cheap, positions)) else copy(x, order=tuple(range(x.rank)))


def auxiliary(tensor: Tensor) -> Tensor:
    tensor.is_auxiliary = True
    return tensor


def reads_only_weights(expr: Expr) -> bool:
    return all(isinstance(load.tensor, Constant) for load in ex.loads_in(expr))


def computed(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that need a kernel, each after its sources."""
    found: set[Tensor] = set()
    pending = list(outputs)
    while pending:
        tensor = pending.pop()
        if tensor not in found and tensor.size != 0 and not isinstance(tensor, Input | Constant):
            found.add(tensor)
            pending += tensor.sources
    return sorted(found, key=lambda tensor: tensor.serial)
