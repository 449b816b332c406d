"""The writer's loads and stores, and the kernel arguments that they bring."""

from collections.abc import Iterable
from functools import partial
from importlib.resources import files

import numpy as np

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen import approximations
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid, Job, Kernel, Store
from clinfer_server.backends.opencl.compiler.codegen.writer import UINT32, Writer, c_type, check_count
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Tensor
from clinfer_server.backends.opencl.targets.nvidia.hopper import large_local_memory

# What C calls the stored form. A half is moved as 16 bits, which needs no extension.
_RAW: dict[DType, DType] = {ex.BOOL: np.dtype(np.uint8), ex.FLOAT16: np.dtype(np.uint16)}
_CPU_PREAMBLE = files("clinfer_server.backends.opencl.targets.cpu").joinpath("intrinsics.cl").read_text()
MOST_SHUFFLED_STRIDE = 5


def _is_piecewise_straight(address: Size, lane: Variable | None) -> bool:
    """Whether neighbouring components are likely to be neighbours in memory: no data or scale moves them."""
    parts = [part for part in ex.walk(ex.number(address)) if lane in part.variables]
    return all(part.op != "load" and part.dtype.kind != "f" for part in parts)


class KernelWriter(Writer):
    """Writes a kernel's body, in which `group` is the work-group's number and `item` the place in it."""

    def __init__(self, job: Job) -> None:
        super().__init__(approximations.for_target(job.target))
        self.job = job
        self.is_banded = job.bands is not None
        """One work-item runs all the loops of a band."""
        self._scratch: dict[Tensor, str] = {}
        self._tensors: dict[Tensor, str] = {}
        self._written: set[Tensor] = set()
        self._streams: dict[Expr, str] = {}
        self._fault: Tensor | None = None
        self.local_bytes = 0

    def finish(self, grid: Grid) -> Kernel:
        check_count(grid.groups)
        declarations = [
            f"global {'const ' * (tensor not in self._written)}{self._raw_type(tensor)}* restrict {name}"
            for tensor, name in self._tensors.items()
        ]
        declarations += [f"const uint {name}" for name in self.sizes.values()]
        body = "\n".join(self.lines)
        tensors, preamble = list(self._tensors), _CPU_PREAMBLE if self.job.target.is_cpu else ""
        local = (self.local_bytes, self._local_declaration() if self.local_bytes else "")
        return Kernel(declarations, body, tensors, list(self.sizes), grid, self._fault, *local, preamble)

    def _local_declaration(self) -> str:
        if self.job.target.has_warpgroups:
            return large_local_memory("shared", self.local_bytes)
        return f"local uint4 shared[{self.local_bytes // 16}] __attribute__((aligned(128)));"

    def local_array(self, dtype: DType, width: int, length: int) -> str:
        """A new array in the group's local memory."""
        pointer = f"local {c_type(dtype, width)}*"
        name = self.let(pointer, f"({pointer})(shared + {self.local_bytes // 16})", "shared")
        self.local_bytes += -(-max(4, dtype.itemsize) * width * length // 32) * 32
        return name

    def _raw_type(self, tensor: Tensor, width: int = 1) -> str:
        dtype = self.job.stored_as(tensor)
        return c_type(_RAW.get(dtype, dtype), width)

    def _argument(self, tensor: Tensor) -> str:
        return self._scratch.get(tensor) or self._tensors.setdefault(tensor, f"p{len(self._tensors)}")

    def _space(self, tensor: Tensor) -> str:
        return "private" if tensor in self._scratch else "global"

    def declare(self, tensor: Tensor) -> None:
        self._scratch[tensor] = name = self.fresh("band")
        self.line(f"{self._raw_type(tensor)} {name}[{tensor.size}] __attribute__((aligned(64)));")

    def share(self, tensor: Tensor) -> None:
        """Keep the tensor in the group's local memory, where it is read and written element by element."""
        dtype = self.job.stored_as(tensor)
        self._scratch[tensor] = self.local_array(_RAW.get(dtype, dtype), 1, int(tensor.size))

    def _unaligned(self, tensor: Tensor, type_name: str, pointer: str) -> str:
        return f"UNALIGNED({self._space(tensor)}, {type_name}, {pointer})"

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

    def stream(self, load: Expr, step: Variable) -> None:
        """Before the loop over `step`, work out once where the load starts. A masked one reads zeros."""
        tensor, mask, address = load.tensor, load.mask, load.address
        stride = ix.stride_of(address, step)
        if stride in (None, 0) or self.lane_stride(address) not in (0, 1) or load in self._streams:
            return
        start = self.pointer(tensor, ix.substitute(self.first_lane(address), {step: 0}))
        if mask is not ex.TRUE:
            is_short = stride in (1, 2) and isinstance(step.extent, int)
            if not is_short or self.varies(load) or step in mask.variables:
                return
            zeros = Constant.of(np.zeros(int(step.extent) * int(stride or 0), self.job.stored_as(tensor)))
            zeros = next((t for t in self._tensors if isinstance(t, Constant) and t.key == zeros.key), zeros)
            start = f"{self.value(mask)} ? {start} : {self._argument(zeros)}"
        name = self.let(f"{self._space(tensor)} const {self._raw_type(tensor)}*", start, "s")
        self._streams[load] = f"({name} + (size_t){{}} * (int){self.size(stride or 0)})"
        self._step = step

    def streamed(self, load: Expr) -> str | None:
        """The pointer to a streamed load's element, inside its loop."""
        return self._streams[load].format(self.size(self._step.index)) if load in self._streams else None

    def word(self, load: Expr) -> str:
        """The 32 bits that start at the load's element."""
        streamed, mask = self.streamed(load), load.mask
        text = self._unaligned(load.tensor, "int", streamed or self.pointer(load.tensor, load.address))
        return self.let(
            "const int", text if streamed or mask is ex.TRUE else f"{self.value(mask)} ? {text} : 0"
        )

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
        if self.job.target.is_cpu and width >= 8 and (extreme := self._extreme(expr)):
            return extreme
        if expr.op == "half_exp2" and self.job.target.has_tensor_cores:
            name = self.value(expr.args[0])
            parts = [f"{name}.s{lane:x}" for lane in range(width)] if width > 1 else [name]
            return f"({c_type(expr.dtype, width)})({', '.join(map(self.power_of_two, parts))})"
        if expr.op == "load":
            return self._from_raw(self._read(expr), self.job.stored_as(expr.tensor), width)
        return super()._text(expr)

    def _extreme(self, expr: Expr) -> str | None:
        """A choice of the greater or the lesser of two float vectors, as a CPU's own instruction."""
        if expr.op != "where" or expr.dtype != ex.FLOAT32:
            return None
        condition, b, a = expr.args
        for name, is_chosen in (("GREATER", a < b), ("LESSER", b < a)):
            if condition is is_chosen:
                return f"{name}_{self.width}({self.vector(b)}, {self.vector(a)})"
            if condition is is_chosen | ex.is_nan(b):
                x, y = self.vector(a), self.vector(b)
                return f"{y} != {y} ? {y} : {name}_{self.width}({y}, {x})"
        return None

    def _from_raw(self, raw: str, dtype: DType, width: int) -> str:
        if dtype == ex.FLOAT16:
            name = self.let(f"const {c_type(_RAW[dtype], width)}", raw)
            return f"vload_half{width if width > 1 else ''}(0, (const half*)&{name})"
        if dtype == ex.BOOL:
            return f"convert_{c_type(dtype, width)}({raw}) != 0"
        return raw

    def to_raw(self, value: str, dtype: DType, width: int) -> str:
        if dtype == ex.FLOAT16 and width > 1 and self.job.target.has_tensor_cores:
            vector = self.let(f"const float{width}", value)
            pairs = [
                self.pair_of_halves(f"{vector}.s{i:x}", f"{vector}.s{i + 1:x}") for i in range(0, width, 2)
            ]
            words = f"({c_type(UINT32, width // 2)})({', '.join(pairs)})"
            return self.let(f"const ushort{width}", f"as_ushort{width}({words})", "h")
        if dtype == ex.FLOAT16:
            self.line(f"{c_type(_RAW[dtype], width)} {(name := self.fresh('h'))};")
            self.line(f"vstore_half{width if width > 1 else ''}({value}, 0, (half*)&{name});")
            return name
        return f"convert_{c_type(_RAW[dtype], width)}({value} & 1)" if dtype == ex.BOOL else value

    def pair_of_halves(self, first: str, second: str) -> str:
        """For NVIDIA. If a warpgroup's sums are rounded singly, its products wait for each other."""
        name = self.let("uint", "0")
        self.line(f'__asm__("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"({name}) : "f"({first}), "f"({second}));')
        return name

    def power_of_two(self, exponent: str) -> str:
        """For NVIDIA, whose OpenCL functions take three more instructions to give subnormal results."""
        name = self.let("float", "0")
        self.line(f'__asm__("ex2.approx.ftz.f32 %0, %1;" : "=f"({name}) : "f"({exponent}));')
        return name

    def is_aligned_vector(self, address: Size) -> bool:
        return self.lane_stride(address) == 1 and ix.is_multiple(self.first_lane(address), self.width)

    def _read(self, load: Expr) -> str:
        tensor, mask, address = load.tensor, load.mask, load.address
        width = self.width_of(load)
        raw_type = self._raw_type(tensor, width)
        if pointer := self.streamed(load):
            return f"*{pointer}" if width == 1 else self._unaligned(tensor, raw_type, pointer)
        if width == 1 or (self.lane_stride(address) == 1 and not self.varies(mask)):
            pointer = self.pointer(tensor, self.first_lane(address))
            if width == 1:
                text = f"*{pointer}"
            elif self.job.target.is_cpu:
                text = self._unaligned(tensor, raw_type, pointer)
            elif self.is_aligned_vector(address):
                text = f"*(global const {raw_type}*){pointer}"
            else:
                text = f"vload{width}(0, {pointer})"
            return text if mask is ex.TRUE else f"({raw_type})({self.value(mask)} ? {text} : ({raw_type})(0))"
        if self.job.target.is_cpu and (vector := self._read_nearby(load)):
            return vector
        return self._gather(load)

    def _read_nearby(self, load: Expr) -> str | None:
        """A CPU reads whole vectors wherever the components lie close together, and all are wanted."""
        tensor, address, raw_type = load.tensor, load.address, self._raw_type(load.tensor, self.width)
        stride, lanes = self.lane_stride(address), self._all_lanes(load.mask)
        if lanes is None:
            return None
        if isinstance(stride, int) and 0 < abs(stride) <= MOST_SHUFFLED_STRIDE:
            is_whole, read = self.value(lanes[0]), partial(self._shuffled, load, stride)
        elif stride is None and load.mask is ex.TRUE and _is_piecewise_straight(address, self.lane):
            # Tiling and padding wrap, reflect or clamp a position, which few vectors notice.
            places = self.size(address)
            assert self.lane
            is_whole = f"!ANY({places} - {self.size(self.lane.index)} != {places}.s0)"
            read = partial(self._unaligned, tensor, raw_type, f"{self._argument(tensor)} + {places}.s0")
        else:
            return None
        if stride and lanes[0] is ex.TRUE:
            return read()
        name, is_wanted = self.let(raw_type, "0"), self.value(lanes[1])
        with self.block(f"if ({is_whole})"):
            self.line(f"{name} = {read()};")
        with self.block(f"else if ({is_wanted})"):
            self.line(f"{name} = {self._gather(load)};")
        return name

    def _shuffled(self, load: Expr, stride: int) -> str:
        """Components picked from vectors that cover them. The last of those ends on the last component."""
        width, raw_type = self.width, self._raw_type(load.tensor, self.width)
        wanted = [stride * lane for lane in range(width)]
        starts = [min(start, max(wanted) + 1 - width) for start in range(min(wanted), max(wanted) + 1, width)]
        pointers = (self.pointer(load.tensor, self.first_lane(load.address) + start) for start in starts)
        vectors = [self.let(f"const {raw_type}", self._unaligned(load.tensor, raw_type, p)) for p in pointers]
        sources = [(place - starts[0]) // width for place in wanted]
        picks = [(source, place - starts[source]) for source, place in zip(sources, wanted, strict=True)]
        return self.picked(vectors, picks, self.job.stored_as(load.tensor).itemsize)

    def _all_lanes(self, mask: Expr) -> tuple[Expr, Expr] | None:
        """Whether a mask made of ranges holds for all components, and whether it may hold for any."""
        assert self.lane
        if mask.op == "and":
            left, right = map(self._all_lanes, mask.args)
            return left and right and (left[0] & right[0], left[1] & right[1])
        if not self.varies(mask):
            return mask, mask
        stride = self.lane_stride(mask.args[0]) if mask.op == "within" else None
        if not isinstance(stride, int) or stride < 0:
            return None
        first, limit, span = self.first_lane(mask.args[0]), mask.args[1], stride * (self.width - 1)
        return ex.within(first, limit) & ex.within(first + span, limit), ex.within(first + span, limit + span)

    def _gather(self, load: Expr) -> str:
        tensor, mask, width = load.tensor, load.mask, self.width
        raw_type, address = self._raw_type(tensor, width), load.address
        if self.job.target.is_cpu and raw_type == "float16" and self.lane_stride(address) == 1:
            return f"READ_WHERE({self.vector(mask)}, {self.pointer(tensor, self.first_lane(address))})"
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
        raw = self.to_raw(value, self.job.stored_as(tensor), width)
        if width == 1:
            self.line(f"*{self.pointer(tensor, address)} = {raw};")
        elif self.lane_stride(address) != 1:
            raw = self.let(f"const {self._raw_type(tensor, width)}", raw)
            for lane, element in enumerate(self._components(tensor, address)):
                self.line(f"{element} = {raw}.s{lane:x};")
        elif self.job.target.is_cpu:
            pointer = self.pointer(tensor, self.first_lane(address))
            self.line(f"{self._unaligned(tensor, self._raw_type(tensor, width), pointer)} = {raw};")
        elif self.is_aligned_vector(address):
            pointer = self.pointer(tensor, self.first_lane(address))
            self.line(f"*(global {self._raw_type(tensor, width)}*){pointer} = {raw};")
        else:
            self.line(f"vstore{width}({raw}, 0, {self.pointer(tensor, self.first_lane(address))});")
