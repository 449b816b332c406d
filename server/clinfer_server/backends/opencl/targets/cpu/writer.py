"""A CPU's kernel writer: unaligned vectors, shuffles in place of gathers, and hoisted pointers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib.resources import files

import numpy as np

from clinfer_server.backends.opencl.compiler.codegen import approximations
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Tensor
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec
from clinfer_server.backends.opencl.targets.cpu.tasks import over_tasks

MAX_SHUFFLED_STRIDE = 5
_INTRINSICS, _HEAP, _NEON = (
    files(__package__).joinpath(name).read_text() for name in ("intrinsics.cl", "heap.cl", "neon.cl")
)


def _is_piecewise_contiguous(address: Size, lane: Variable | None) -> bool:
    """Whether adjacent lanes are likely to be adjacent in memory: no data or scale moves them."""
    parts = [part for part in ex.walk(ex.number(address)) if lane in part.variables]
    return all(part.op != "load" and part.dtype.kind != "f" for part in parts)


class CpuWriter(KernelWriter):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec, approximations.in_plain_arithmetic)
        self.preamble = _INTRINSICS + _HEAP + _NEON * ("neon" in spec.target.hardware.features)
        self._streams: dict[Expr, str] = {}

    def over_grid(self, loops: Sequence[Variable], work: int) -> AbstractContextManager[Grid]:
        return over_tasks(self, loops, work)

    def _space(self, tensor: Tensor) -> str:
        return "private" if tensor in self._scratch else "global"

    def declare(self, tensor: Tensor) -> None:
        self._scratch[tensor] = name = self.fresh("scratch")
        self.line(f"{self._raw_type(tensor)} {name}[{tensor.size}] __attribute__((aligned(64)));")

    def _unaligned(self, tensor: Tensor, type_name: str, pointer: str) -> str:
        return f"UNALIGNED({self._space(tensor)}, {type_name}, {pointer})"

    def stream(self, load: Expr, step: Variable) -> None:
        """Hoist the load's pointer out of the loop over `step`. If it is masked off, it points at zeros."""
        tensor, mask, address = load.tensor, load.mask, load.address
        stride = ix.stride_of(address, step)
        if stride in (None, 0) or self.lane_stride(address) not in (0, 1) or load in self._streams:
            return
        start = self.pointer(tensor, ix.substitute(self.first_lane(address), {step: 0}))
        if mask is not ex.TRUE:
            is_short = stride in (1, 2) and isinstance(step.extent, int)
            if not is_short or self.varies(load) or step in mask.variables:
                return
            zeros = Constant.of(np.zeros(int(step.extent) * int(stride or 0), self.spec.stored_as(tensor)))
            zeros = next((t for t in self._tensors if isinstance(t, Constant) and t.key == zeros.key), zeros)
            start = f"{self.value(mask)} ? {start} : {self._argument(zeros)}"
        name = self.let(f"{self._space(tensor)} const {self._raw_type(tensor)}*", start, "s")
        self._streams[load] = f"({name} + (size_t){{}} * (int){self.size(stride or 0)})"
        self._step = step

    def streamed(self, load: Expr) -> str | None:
        """The pointer to a streamed load's element, inside its loop."""
        return self._streams[load].format(self.size(self._step.index)) if load in self._streams else None

    def load_int32(self, load: Expr) -> str:
        """The 32 bits that start at the load's element."""
        streamed, mask = self.streamed(load), load.mask
        text = self._unaligned(load.tensor, "int", streamed or self.pointer(load.tensor, load.address))
        return self.let(
            "const int", text if streamed or mask is ex.TRUE else f"{self.value(mask)} ? {text} : 0"
        )

    def shuffle(self, vectors: Sequence[str], picks: Sequence[tuple[int, int]], itemsize: int) -> str:
        """A vector of lanes from several vectors. Each pick is a vector's number and a lane of it."""
        mask, width = c_type(np.dtype(f"u{itemsize}"), self.width), self.width
        result, places = vectors[0], [place for _, place in picks]
        for number, vector in enumerate(vectors[1:] or vectors, 1):
            places = [width + p if n == number else old for old, (n, p) in zip(places, picks, strict=True)]
            result, places = f"PICK({mask}, {result}, {vector}, {str(places)[1:-1]})", list(range(width))
        return result

    def _text(self, expr: Expr) -> str:
        return (self.width_of(expr) >= 8 and self._min_or_max(expr)) or super()._text(expr)

    def _min_or_max(self, expr: Expr) -> str | None:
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

    def _read(self, load: Expr) -> str:
        if (pointer := self.streamed(load)) is None:
            return super()._read(load)
        if not self.varies(load):
            return f"*{pointer}"
        return self._unaligned(load.tensor, self._raw_type(load.tensor, self.width), pointer)

    def _read_vector(self, tensor: Tensor, address: Size) -> str:
        pointer = self.pointer(tensor, self.first_lane(address))
        return self._unaligned(tensor, self._raw_type(tensor, self.width), pointer)

    def _write_vector(self, tensor: Tensor, address: Size, raw: str) -> None:
        self.line(f"{self._read_vector(tensor, address)} = {raw};")

    def _read_scattered(self, load: Expr) -> str:
        return self._read_nearby(load) or self._gather(load)

    def _read_nearby(self, load: Expr) -> str | None:
        """Whole vectors in place of a gather, wherever the lanes lie close together and none is masked."""
        tensor, address, raw_type = load.tensor, load.address, self._raw_type(load.tensor, self.width)
        stride, lanes = self.lane_stride(address), self._all_lanes(load.mask)
        if lanes is None:
            return None
        if isinstance(stride, int) and 0 < abs(stride) <= MAX_SHUFFLED_STRIDE:
            is_whole, read = self.value(lanes[0]), partial(self._read_strided, load, stride)
        elif stride is None and load.mask is ex.TRUE and _is_piecewise_contiguous(address, self.lane):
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

    def _read_strided(self, load: Expr, stride: int) -> str:
        """A strided load, shuffled from vectors that cover it. The last of those ends on the last element."""
        width, raw_type = self.width, self._raw_type(load.tensor, self.width)
        wanted = [stride * lane for lane in range(width)]
        starts = [min(start, max(wanted) + 1 - width) for start in range(min(wanted), max(wanted) + 1, width)]
        pointers = (self.pointer(load.tensor, self.first_lane(load.address) + start) for start in starts)
        vectors = [self.let(f"const {raw_type}", self._unaligned(load.tensor, raw_type, p)) for p in pointers]
        sources = [(place - starts[0]) // width for place in wanted]
        picks = [(source, place - starts[source]) for source, place in zip(sources, wanted, strict=True)]
        return self.shuffle(vectors, picks, self.spec.stored_as(load.tensor).itemsize)

    def _all_lanes(self, mask: Expr) -> tuple[Expr, Expr] | None:
        """Whether a mask made of ranges holds for all lanes, and whether it may hold for any."""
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
        tensor, address = load.tensor, load.address
        if self._raw_type(tensor, self.width) == "float16" and self.lane_stride(address) == 1:
            return f"READ_WHERE({self.vector(load.mask)}, {self.pointer(tensor, self.first_lane(address))})"
        return super()._read_scattered(load)
