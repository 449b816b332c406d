"""The vendors' compilers, and which of them each named device has."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.codegen.kernel import KernelText
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelLimits
from clinfer_server.backends.opencl.launch.program import pack_count, source_of
from clinfer_server.backends.opencl.launch.trial import group_sizes
from tools.lab import probe
from tools.lab.debian import Root
from tools.lab.folder import LAB, install

_MESA = ["mesa-opencl-icd", "mesa-drm-shim"]
_SID = Root("sid", ["sid"], [*_MESA, "qemu-user", "intel-ocloc", "intel-opencl-icd"])
_ARM = Root("armsid", ["sid"], [*_MESA, "python3"], "arm64")
_ROCM = Root("trixie", ["trixie"], ["clang-17", "rocm-device-libs-17"])
_OPTIONS = ["-cl-std=CL1.2", "-w", "-cl-fp32-correctly-rounded-divide-sqrt"]


class Report(NamedTuple):
    """What a compiler or a driver says of one kernel. The numbers that it does not give are None."""

    error: str = ""
    spilled_bytes: int = 0
    """Of each work-item's memory outside its registers, whether spilled or declared."""
    max_group_size: int | None = None
    free_local_bytes: int | None = None
    """What the device has beyond the kernel's use. It is negative if that is too much."""
    launched_with: int | None = None
    """The size of work-group that the driver accepted, or 0."""
    load_cycles_per_fma: float | None = None


class Compiler(ABC):
    @abstractmethod
    def program(self) -> Path:
        """The file whose version decides the reports. It is installed if need be."""

    @abstractmethod
    def report(self, kernel: KernelText) -> Report: ...

    def close(self) -> None:  # noqa: B027
        """End any process that it keeps."""


@dataclass
class Mesa(Compiler):
    """One of Mesa's drivers, over the shim that stands in for Linux's and accepts any work."""

    driver: str
    shim: str
    gpu: str
    """The setting by which the shim knows which GPU to be."""
    root: Root = _SID
    """Debian builds some shims only for Arm."""
    _probe: subprocess.Popen | None = field(default=None, repr=False)

    def program(self) -> Path:
        self._command()
        return self.root.find("usr/lib/*/libRusticlOpenCL.so.1")

    def report(self, kernel: KernelText) -> Report:
        if not self._probe:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            self._probe = subprocess.Popen(self._command(), text=True, errors="replace", **pipes)
            if "error" in (greeting := self._answer()[0]):
                sys.exit(f"Mesa's {self.driver} driver did not start: {greeting['error']}")
        request = {
            "source": source_of(kernel),
            "name": kernel.name,
            "tensors": kernel.tensor_count,
            "packs": pack_count(kernel),
            "sizes": group_sizes(kernel, KernelLimits(kernel.group_size, kernel.local_bytes)),
        }
        print(json.dumps(request), file=self._probe.stdin, flush=True)
        answer, printed = self._answer()
        cycles = re.findall(r"([\d.]+) fma,.* ([\d.]+) ls,", printed)
        fma, load_store = map(float, cycles[-1]) if cycles else (0, 0)
        return Report(**answer, load_cycles_per_fma=load_store / fma if fma else None)

    def close(self) -> None:
        if self._probe:
            with contextlib.suppress(BrokenPipeError):
                self._probe.communicate()
            self._probe = None

    def _answer(self) -> tuple[dict, str]:
        """The probe's next answer, and what the driver printed before it."""
        printed = ""
        for line in self._probe.stdout:
            if line.startswith(probe.ANSWER):
                return json.loads(line.removeprefix(probe.ANSWER)), printed
            printed += line
        self.close()
        return {"error": f"the driver crashed: {printed[-1000:]}"}, ""

    def _command(self) -> list[str]:
        settings = [
            self.gpu,
            f"RUSTICL_ENABLE={self.driver}",
            "BIFROST_MESA_DEBUG=shaderdb",
            "MESA_SHADER_CACHE_DISABLE=true",  # a cached kernel prints no statistics
        ]
        loader = [*self.root.loader(), "--preload", f"lib{self.shim}_noop_drm_shim.so"]
        if self.root is _ARM:
            python = _ARM.find("usr/bin/python3").resolve()
            settings.append(f"PYTHONPATH={_arm_pyopencl(python.name.removeprefix('python'))}")
            emulator = [str(_SID.find("usr/bin/qemu-aarch64")), "-cpu", "cortex-a76"]
            return _ARM.with_rusticl([*settings, *emulator, *loader, str(python), "-P", probe.__file__])
        return self.root.with_rusticl([*settings, *loader, sys.executable, "-P", probe.__file__])


def _arm_pyopencl(python_version: str) -> Path:
    folder = LAB / "arm-python"
    if not (folder / "pyopencl").exists():
        platforms = [f"--platform=manylinux{each}_aarch64" for each in ("_2_28", "_2_27", "2014")]
        wheels = ["--only-binary=:all:", f"--python-version={python_version}", *platforms]
        install("pyopencl", sys.executable, "-m", "pip", "install", "--target", folder, *wheels, "pyopencl")
    return folder


@dataclass
class Ocloc(Compiler):
    """The offline form of the compiler in Intel's GPU driver."""

    device: str

    def program(self) -> Path:
        return _SID.find("usr/bin/ocloc*")

    def report(self, kernel: KernelText) -> Report:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "k.cl").write_text(source_of(kernel))
            arguments = ["-q", "-file", "k.cl", "-output", "k", "-output_no_suffix", "-device", self.device]
            command = [*_SID.loader(), self.program(), "compile", *arguments, "-options", " ".join(_OPTIONS)]
            finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if finished.returncode:
                return Report(finished.stdout + finished.stderr or "the compiler crashed")
            sizes = re.findall(rb"(?:spill|private)_size: +(\d+)", Path(folder, "k.bin").read_bytes())
        return Report(spilled_bytes=sum(map(int, sizes)))


@dataclass
class Llvm(Compiler):
    """LLVM's AMD back end with ROCm's libraries, which is the compiler in AMD's driver."""

    processor: str

    def program(self) -> Path:
        return _ROCM.find("usr/lib/llvm-17/bin/clang")

    def report(self, kernel: KernelText) -> Report:
        resources = _ROCM.find("usr/lib/llvm-17/lib/clang/17")
        paths = [f"-resource-dir={resources}", f"--rocm-device-lib-path={resources}/amdgcn/bitcode"]
        machine = ["--target=amdgcn-amd-amdhsa", f"-mcpu={self.processor}"]
        command = [
            *_ROCM.loader(),
            self.program(),
            *paths,
            *machine,
            *_OPTIONS,
            "-O3",
            "-S",
            "-o-",
            "-xcl",
            "-",
        ]
        finished = subprocess.run(command, input=source_of(kernel), capture_output=True, text=True)
        if finished.returncode:
            return Report(finished.stderr or "the compiler crashed")
        return Report(spilled_bytes=max(map(int, re.findall(r"; ScratchSize: (\d+)", finished.stdout))))


COMPILERS: dict[str, Compiler] = {
    "mali-g610": Mesa("panfrost", "panfrost", "PAN_GPU_ID=a867", _ARM),
    "mali-g52": Mesa("panfrost", "panfrost", "PAN_GPU_ID=7212", _ARM),
    "raspberry-pi-5": Mesa("v3d", "v3d", "V3D_GPU_ID=71", _ARM),
    "adreno-702": Mesa("freedreno", "freedreno", "FD_GPU_ID=702"),
    "adreno-660": Mesa("freedreno", "freedreno", "FD_GPU_ID=660"),
    "adreno-740": Mesa("freedreno", "freedreno", "FD_GPU_ID=740"),
    "intel-xe": Ocloc("tgllp"),
    "intel-meteor-lake": Ocloc("mtl"),
    "intel-arc-a770": Ocloc("dg2"),
    "intel-arc-b580": Ocloc("bmg"),
    "intel-panther-lake": Ocloc("ptl"),
    "amd-rdna2": Mesa("radeonsi", "amdgpu", "AMDGPU_GPU_ID=navi21"),
    "amd-rdna3": Mesa("radeonsi", "amdgpu", "AMDGPU_GPU_ID=navi31"),
    "amd-rdna2-rocm": Llvm("gfx1030"),
    "amd-rdna3-rocm": Llvm("gfx1100"),
    "amd-cdna2": Llvm("gfx90a"),
}
"""By named device. Arm's, Qualcomm's and NVIDIA's own compilers come only with their hardware."""
