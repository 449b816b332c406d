"""Debian's packages from any release, unpacked in a folder and run from there with their own C library."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.lab.folder import LAB, install, require, write_whole

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


@dataclass(frozen=True)
class Root:
    name: str
    suites: Sequence[str]
    """Each package comes from the last of these that has it."""
    packages: Sequence[str]
    architecture: str = "amd64"

    @property
    def folder(self) -> Path:
        return LAB / self.name

    @property
    def libraries(self) -> Path:
        return self.folder / f"usr/lib/{_MACHINES[self.architecture]}-linux-gnu"

    def find(self, pattern: str) -> Path:
        """The last file by name that fits. The packages are unpacked if they are not there yet."""
        if not self.folder.exists():
            self._unpack()
        return max(self.folder.glob(pattern))

    def loader(self) -> list[str]:
        """The start of a command that runs any program with this root's libraries."""
        loader = self.find(f"{self.libraries.relative_to(self.folder)}/ld-linux-*.so.?")
        return [str(loader), "--library-path", f"{self.libraries}:{self.folder}/usr/lib"]

    def with_rusticl(self, command: Sequence[str]) -> list[str]:
        """The command, with this root's Mesa as its only OpenCL driver.

        Mesa reads two folders by their absolute paths. A copy of it reads them through descriptors instead,
        which spares us a chroot.
        """
        folders = {8: self.find("usr/lib/clc"), 9: self.find("usr/lib/llvm-*/lib/clang").parents[1]}
        original = self.find("usr/lib/*/libRusticlOpenCL.so.1")
        copy = LAB / f"relocated/{self.name}-{original.stat().st_mtime_ns}.so"
        if not copy.exists():
            code = original.read_bytes()
            for descriptor, folder in folders.items():
                path = f"/{folder.relative_to(self.folder)}".encode()
                code = code.replace(path, f"/dev/fd/{descriptor}".encode().ljust(len(path), b"/"))
            write_whole(copy, code)
        opening = " ".join(f"{number}<{shlex.quote(str(folder))}" for number, folder in folders.items())
        return ["sh", "-c", f'exec "$@" {opening}', "sh", "env", f"OCL_ICD_VENDORS={copy}", *command]

    def _unpack(self) -> None:
        require("apt-get", "Run it on Debian or Ubuntu, or in a container of either.")
        print(f"Unpacking Debian's {', '.join(self.packages)} in {self.folder}", file=sys.stderr)
        LAB.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=LAB) as name:
            state = Path(name)
            apt = self._private_apt(state)
            install(self.name, *apt, "update", "--error-on=any")
            install(self.name, *apt, "install", "--download-only", "-t", self.suites[-1], *self.packages)
            for package in (state / "archives").glob("*.deb"):
                install(package.name, "dpkg", "--extract", package, state / "root")
            (state / "root").rename(self.folder)

    def _private_apt(self, state: Path) -> list[str]:
        """apt-get for an empty system of this architecture. It reads and writes only in `state`."""
        for folder in ("lists/partial", "archives/partial", "none"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()
        source = f"deb [signed-by={_KEYRING}] {_mirror()}"
        (state / "sources.list").write_text("".join(f"{source} {suite} main\n" for suite in self.suites))
        settings = {
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": state / "none",
            "Dir::Etc::PreferencesParts": state / "none",
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "APT::Architecture": self.architecture,
            "APT::Architectures": self.architecture,
            "APT::Install-Recommends": False,
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
        }
        return ["apt-get", "--yes", *(f"-o{name}={value}" for name, value in settings.items())]


def _mirror() -> str:
    listing = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    used = re.findall(r"\S+/debian/$", subprocess.check_output(listing, text=True), re.MULTILINE)
    mirror = os.environ.get("DEBIAN_MIRROR") or next(iter(used), None)
    if not mirror or not Path(_KEYRING).exists():
        sys.exit("The lab needs Debian's packages: set DEBIAN_MIRROR, and install debian-archive-keyring.")
    return mirror
