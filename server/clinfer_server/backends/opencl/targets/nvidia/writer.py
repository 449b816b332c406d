"""NVIDIA's kernel writers: PTX for conversions and exponentials, `cp.async`, and Hopper's local memory."""

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.writer import UINT32, c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter
from clinfer_server.backends.opencl.targets.nvidia.async_staging import AsyncStaging
from clinfer_server.backends.opencl.targets.nvidia.hopper import large_local_memory


class NvidiaWriter(GpuWriter):
    def staging(self, group_size: int, dtype: DType) -> AsyncStaging:
        return AsyncStaging(self, group_size, dtype)

    def _text(self, expr: Expr) -> str:
        if expr.op != "half_exp2":
            return super()._text(expr)
        name, width = self.value(expr.args[0]), self.width_of(expr)
        parts = [f"{name}.s{lane:x}" for lane in range(width)] if width > 1 else [name]
        return f"({c_type(expr.dtype, width)})({', '.join(map(self.exp2, parts))})"

    def to_raw(self, value: str, dtype: DType, width: int) -> str:
        if dtype != ex.FLOAT16 or width == 1:
            return super().to_raw(value, dtype, width)
        vector = self.let(f"const float{width}", value)
        pairs = [self.pack_half2(f"{vector}.s{i:x}", f"{vector}.s{i + 1:x}") for i in range(0, width, 2)]
        packed = f"({c_type(UINT32, width // 2)})({', '.join(pairs)})"
        return self.let(f"const ushort{width}", f"as_ushort{width}({packed})", "h")

    def pack_half2(self, first: str, second: str) -> str:
        """Round two floats in one instruction. Rounding accumulators singly would serialise `wgmma`."""
        name = self.let("uint", "0")
        self.line(f'__asm__("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"({name}) : "f"({first}), "f"({second}));')
        return name

    def exp2(self, exponent: str) -> str:
        """`ex2.approx`, flushing to zero. OpenCL's `exp2` takes three more instructions, for subnormals."""
        name = self.let("float", "0")
        self.line(f'__asm__("ex2.approx.ftz.f32 %0, %1;" : "=f"({name}) : "f"({exponent}));')
        return name


class HopperWriter(NvidiaWriter):
    def _local_declaration(self) -> str:
        return large_local_memory("shared", self.local_bytes)
