"""Run Python with another OpenCL driver as its only one: `python -m tools.lab.drivers DRIVER ARGUMENT...`.

These drivers compute on the CPU, and between them have most of the extensions that GPUs' kernels use.
"""

import contextlib
import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tools.lab.debian import Root
from tools.lab.folder import LAB, install, require, write_whole

_MESA = Root("rusticl", ["trixie", "trixie-backports"], ["mesa-opencl-icd"])


def _rusticl() -> list[str]:
    """Python's own children need the newer C library too, so a script stands in for its executable."""
    environment = LAB / f"relocated/python{sys.prefix.replace('/', '-')}"
    environment.mkdir(parents=True, exist_ok=True)
    for name in ("pyvenv.cfg", "lib"):  # Python looks for its virtual environment beside its executable
        with contextlib.suppress(FileExistsError):
            (environment / name).symlink_to(Path(sys.prefix, name))
    script = environment / "bin/python"
    settings = ["RUSTICL_ENABLE=llvmpipe", f"PYTHONEXECUTABLE={script}"]
    command = _MESA.with_rusticl([*settings, *_MESA.loader(), sys.executable])
    return [str(write_whole(script, f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'.encode(), 0o755))]


def _from_conda_forge(name: str, package: str) -> list[str]:
    prefix = LAB / name
    vendors = prefix / "etc/OpenCL/vendors"
    if not any(vendors.glob("*.icd")):
        require("micromamba", f"Install it, since {package} comes from conda-forge.")
        print(f"Installing conda-forge's {package} in {prefix}", file=sys.stderr)
        channel = ["--override-channels", "--channel", "conda-forge"]
        install(package, "micromamba", "create", "--yes", "--prefix", prefix, *channel, package)
    # Python's packages would load the system's C++ library first, which may be too old for the driver.
    return ["env", f"OCL_ICD_VENDORS={vendors}", f"LD_PRELOAD={prefix}/lib/libstdc++.so.6", sys.executable]


DRIVERS: dict[str, Callable[[], list[str]]] = {
    "rusticl": _rusticl,
    "pocl": partial(_from_conda_forge, "pocl7", "pocl-cpu=7"),
    "intel": partial(_from_conda_forge, "intel-cpu", "intel-opencl-rt"),
}
"""Each installs its driver if need be, and gives the command for a Python that sees it."""


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in DRIVERS:
        sys.exit(f"usage: python -m tools.lab.drivers {'|'.join(DRIVERS)} ARGUMENT...")
    command = [*DRIVERS[sys.argv[1]](), *sys.argv[2:]]
    for selector in ("OCL_ICD_FILENAMES", "CLINFER_DEVICE"):
        os.environ.pop(selector, None)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
