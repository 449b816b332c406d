"""Targets that go wrong on a real device. The worker that checks one imports it from here."""

import copy
import re
from dataclasses import replace

from clinfer_server.backends.opencl.targets.cpu.target import CpuTarget
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.opencl.targets.nvidia.hopper import MARK
from clinfer_server.backends.opencl.targets.nvidia.target import HopperTarget


class WrongDotProducts(CpuTarget):
    def write_kernel(self, spec, variant):
        kernel = super().write_kernel(spec, variant)
        return replace(kernel, body=re.sub(r"(DOT_\w+\((\w+),.*;)", r"\1 \2 += 1;", kernel.body))


class NoPersistentKernel(CpuTarget):
    def build(self, *arguments, **options):
        separate = replace(self, options=replace(self.options, persistent_kernels=False))
        return CpuTarget.build(separate, *arguments, **options)


class _Appending(GpuTarget):
    def write_kernel(self, spec, variant):
        kernel = super().write_kernel(spec, variant)
        return replace(kernel, body=f"{kernel.body}\n{self.statement}")


class Hanging(_Appending):
    statement = "while (((volatile global float*)p0)[0] != 12345) {}"


class Crashing(_Appending):
    statement = "((volatile global float*)p0)[1L << 45] = 1;"


class Unbuildable(_Appending):
    statement = "no_such_function();"


class BadFeature(_Appending):
    @property
    def statement(self):
        return "no_such_function();" if "bad" in self.hardware.features else ""


class WrongFamilies(GpuTarget):
    """Its matmuls are wrong in the tile families whose names start with "wrong"."""

    def lower_matmul(self, contraction):
        if self.tile_family.startswith("wrong"):
            contraction = replace(contraction, a=contraction.a + 1)
        return super().lower_matmul(contraction)


class OutOfMemory(GpuTarget):
    def build(self, context, *arguments, **options):
        context.allocate(1 << 60)


class StrippedMarks(HopperTarget):
    """Its PTX has lost the marked comments by the time that it is edited."""

    def build(self, context, *arguments, **options):
        def build(sources, progress, edit):
            return context.build(
                sources, progress, lambda source, ptx: edit(source, re.sub(f"{MARK}.*".encode(), b"", ptx))
            )

        stripping = copy.copy(context)
        stripping.build = build
        return super().build(stripping, *arguments, **options)
