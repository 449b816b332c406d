"""The writer of a whole kernel: loads, stores, local memory, and the arguments that they need."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid, Kernel
from clinfer_server.backends.opencl.compiler.codegen.writer import UINT32, Writer, c_type, check_count
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec, Store

# The C types that these are stored as. A half is moved as 16 bits, which needs no extension.
_RAW: dict[DType, DType] = {
    ex.BOOL: np.dtype(np.uint8),
    **dict.fromkeys((ex.FLOAT16, ex.BFLOAT16), np.dtype(np.uint16)),
}


def stored_type(dtype: DType, width: int = 1) -> str:
    return c_type(_RAW.get(dtype, dtype), width)


class KernelWriter(Writer, ABC):
    """Writes a kernel's body, in which `group` is the work-group's id and `item` the local id."""

    preamble = ""
    """Definitions that the target's kernels need."""
    _half_load = "vload_half{n}(0, (const half*)&{bits})"
    _half_store = "vstore_half{n}({value}, 0, (half*)&{bits});"

    def __init__(self, spec: KernelSpec, approximate: Callable[[Expr], Expr | None]) -> None:
        super().__init__(approximate)
        self.spec, self.target = spec, spec.target
        self._scratch: dict[Tensor, str] = {}
        self._tensors: dict[Tensor, str] = {}
        self._written: set[Tensor] = set()
        self._fault: Tensor | None = None
        self.local_bytes = 0
        self._own_reader: Callable[[Expr], str | None] | None = None

    @abstractmethod
    def over_grid(self, loops: Sequence[Variable], work: int) -> AbstractContextManager[Grid]:
        """Share independent loops among the work-items. `work` estimates the operations in one pass."""

    def finish(self, grid: Grid) -> Kernel:
        check_count(grid.groups)
        declarations = [
            f"global {'const ' * (tensor not in self._written)}{self._raw_type(tensor)}* restrict {name}"
            for tensor, name in self._tensors.items()
        ]
        declarations += [f"const uint {name}" for name in self.sizes.values()]
        body = "\n".join(self.lines)
        tensors = list(self._tensors)
        local = (self.local_bytes, self._local_declaration() if self.local_bytes else "")
        return Kernel(declarations, body, tensors, list(self.sizes), grid, self._fault, *local, self.preamble)

    def _local_declaration(self) -> str:
        return f"local uint4 shared[{self.local_bytes // 16}] __attribute__((aligned(128)));"

    def local_array(self, dtype: DType, width: int, length: int) -> str:
        """A new array in the group's local memory."""
        pointer = f"local {c_type(dtype, width)}*"
        name = self.let(pointer, f"({pointer})(shared + {self.local_bytes // 16})", "shared")
        self.local_bytes += -(-max(4, dtype.itemsize) * width * length // 32) * 32
        return name

    def _raw_type(self, tensor: Tensor, width: int = 1) -> str:
        return stored_type(self.spec.stored_as(tensor), width)

    def _argument(self, tensor: Tensor) -> str:
        return self._scratch.get(tensor) or self._tensors.setdefault(tensor, f"p{len(self._tensors)}")

    def share(self, tensor: Tensor) -> None:
        """Keep the tensor in the group's local memory, where it is read and written element by element."""
        dtype = self.spec.stored_as(tensor)
        self._scratch[tensor] = self.local_array(_RAW.get(dtype, dtype), 1, int(tensor.size))

    def as_int32(self, load: Expr) -> Expr:
        """A load of the four bytes from that one on, whose address is a multiple of four."""
        words = Tensor([ix.ceil_div(load.tensor.size, 4)], ex.INT32)
        self._scratch[words] = f"((global const int*){self._argument(load.tensor)})"
        return words.load([load.address // 4], load.mask)

    def first_lane(self, size: Size) -> Size:
        return ix.substitute(size, {self.lane: 0}) if self.lane else size

    def lane_stride(self, size: Size) -> Size | None:
        return ix.stride_of(size, self.lane) if self.lane else 0

    def pointer(self, tensor: Tensor, address: Size) -> str:
        """The constant part stays outside the wrapping arithmetic, so it can be an instruction's offset."""
        offset = ix.terms(address).get((), 0)
        if offset and not ix.fits(tensor.size + abs(offset)):
            offset = 0
        moving = [f"(int){self.size(address - offset)}"] if address != offset else []
        return f"({' + '.join([self._argument(tensor), *moving, *([str(offset)] if offset else [])])})"

    def destination(self, tensor: Tensor, address: Size) -> str:
        """A pointer that the kernel writes through."""
        self._written.add(tensor)
        return self.pointer(tensor, address)

    def _expansion(self, expr: Expr) -> Expr | None:
        if expr.op != "checked":
            return super()._expansion(expr)
        index, limit = expr.args
        is_valid = (index >= 0) & (index < ex.number(limit, ex.INT64))
        self._fault = self._fault or Tensor((), ex.INT32)
        self._written.add(self._fault)
        valid = f"all({self.value(is_valid)})" if self.varies(is_valid) else self.value(is_valid)
        self.line(f"if (!{valid}) *{self._argument(self._fault)} = 1;")
        return ex.cast(ex.where(is_valid, index, 0), ex.INT32)

    def _text(self, expr: Expr) -> str:
        width = self.width_of(expr)
        if expr.op == "to_half":
            return self._from_raw(self.to_raw(self.value(expr.args[0]), ex.FLOAT16, width), ex.FLOAT16, width)
        if expr.op == "load":
            return self._from_raw(self._read(expr), self.spec.stored_as(expr.tensor), width)
        return super()._text(expr)

    def _from_raw(self, raw: str, dtype: DType, width: int) -> str:
        if dtype == ex.FLOAT16:
            name = self.let(f"const {c_type(_RAW[dtype], width)}", raw)
            return self._half_load.format(n=width if width > 1 else "", bits=name)
        if dtype == ex.BFLOAT16:
            return f"as_{c_type(ex.FLOAT32, width)}(convert_{c_type(UINT32, width)}({raw}) << 16)"
        if dtype == ex.BOOL:
            return f"convert_{c_type(dtype, width)}({raw}) != 0"
        return raw

    def to_raw(self, value: str, dtype: DType, width: int) -> str:
        if dtype == ex.FLOAT16:
            self.line(f"{c_type(_RAW[dtype], width)} {(name := self.fresh('h'))};")
            self.line(self._half_store.format(n=width if width > 1 else "", value=value, bits=name))
            return name
        if dtype == ex.BFLOAT16:
            x = self.named(
                self.let(f"const {c_type(ex.FLOAT32, width)}", value), ex.FLOAT32, is_uniform=width == 1
            )
            return self.value(ex.cast(ex.bits(ex.cast(x, dtype), UINT32) >> 16, _RAW[dtype]))
        return f"convert_{c_type(_RAW[dtype], width)}({value} & 1)" if dtype == ex.BOOL else value

    def raw(self, value: Expr, dtype: DType) -> str:
        """The value as that type is stored. What is loaded from a tensor of that type is not converted."""
        width = self.width_of(value)
        if value.op == "load" and self.spec.stored_as(value.tensor) == dtype:
            return self.let(f"const {self._raw_type(value.tensor, width)}", self._read(value))
        return self.to_raw(self.value(value), dtype, width)

    def is_aligned_vector(self, address: Size) -> bool:
        return self.lane_stride(address) == 1 and ix.is_multiple(self.first_lane(address), self.width)

    @contextmanager
    def hoisting(self) -> Iterator[Callable[[], AbstractContextManager[None]]]:
        """Yields a context in which, from anywhere inside this one, lines are written at its start."""
        start, names = len(self.lines), self._names
        hoisted: list[str] = []

        @contextmanager
        def at_start() -> Iterator[None]:
            inner = self.lines, self._names
            self.lines, self._names = hoisted, names
            yield
            self.lines, self._names = inner

        with self.block():
            yield at_start
        self.lines[start:start] = hoisted

    @contextmanager
    def reading_by(self, reader: Callable[[Expr], str | None] | None) -> Iterator[None]:
        """In the block, `reader` gives the C text of each load as it is stored, or None for the usual."""
        outer, self._own_reader = self._own_reader, reader
        yield
        self._own_reader = outer

    def _read(self, load: Expr) -> str:
        if self._own_reader and (text := self._own_reader(load)):
            return text
        tensor, mask, address = load.tensor, load.mask, load.address
        width = self.width_of(load)
        if width > 1 and (self.lane_stride(address) != 1 or self.varies(mask)):
            return self._read_scattered(load)
        raw_type = self._raw_type(tensor, width)
        text = f"*{self.pointer(tensor, address)}" if width == 1 else self._read_vector(tensor, address)
        return text if mask is ex.TRUE else f"({raw_type})({self.value(mask)} ? {text} : ({raw_type})(0))"

    def _read_vector(self, tensor: Tensor, address: Size) -> str:
        pointer = self.pointer(tensor, self.first_lane(address))
        if self.is_aligned_vector(address):
            return f"*(global const {self._raw_type(tensor, self.width)}*){pointer}"
        return f"vload{self.width}(0, {pointer})"

    def _read_scattered(self, load: Expr) -> str:
        """A gather: a vector whose components are not contiguous, or are masked one by one."""
        tensor, mask, width = load.tensor, load.mask, self.width
        raw_type, address = self._raw_type(tensor, width), load.address
        elements = self._components(tensor, address)
        if mask is not ex.TRUE:
            masks = [self.value(mask) + (f".s{lane:x}" if self.varies(mask) else "") for lane in range(width)]
            elements = [f"{m} ? {element} : 0" for m, element in zip(masks, elements, strict=True)]
        return f"({raw_type})({', '.join(elements)})"

    def _components(self, tensor: Tensor, address: Size) -> list[str]:
        """Each component's element, where they do not lie side by side."""
        if (stride := self.lane_stride(address)) is None:
            return [f"{self._argument(tensor)}[{self.size(address)}.s{lane:x}]" for lane in range(self.width)]
        return [
            f"*{self.pointer(tensor, self.first_lane(address) + stride * lane)}" for lane in range(self.width)
        ]

    def store_all(self, stores: Iterable[Store], substituter: ex.Rewriter) -> None:
        for store in stores:
            self.store(store, substituter)

    def store(self, store: Store, substituter: ex.Rewriter) -> None:
        address = substituter.size(store.address)
        self.write(store.tensor, address, self.vector(substituter(store.value), self.width_of(address)))

    def write(self, tensor: Tensor, address: Size, value: str) -> None:
        width = self.width_of(address)
        self._written.add(tensor)
        raw = self.to_raw(value, self.spec.stored_as(tensor), width)
        if width == 1:
            self.line(f"*{self.pointer(tensor, address)} = {raw};")
        elif self.lane_stride(address) != 1:
            raw = self.let(f"const {self._raw_type(tensor, width)}", raw)
            for lane, element in enumerate(self._components(tensor, address)):
                self.line(f"{element} = {raw}.s{lane:x};")
        else:
            self._write_vector(tensor, address, raw)

    def _write_vector(self, tensor: Tensor, address: Size, raw: str) -> None:
        pointer = self.pointer(tensor, self.first_lane(address))
        if self.is_aligned_vector(address):
            self.line(f"*(global {self._raw_type(tensor, self.width)}*){pointer} = {raw};")
        else:
            self.line(f"vstore{self.width}({raw}, 0, {pointer});")
