"""The lab's folder, and the running of the programs that fill it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

LAB = Path(os.environ.get("GPU_LAB") or platformdirs.user_cache_path("clinfer-lab")).absolute()


def require(program: str, cure: str) -> None:
    if not shutil.which(program):
        sys.exit(f"The lab needs {program}, which was not found. {cure}")


def install(what: str, *command: str | Path) -> None:
    """Run a step of the set-up. It is quiet unless it fails."""
    finished = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if finished.returncode:
        sys.exit(f"{finished.stdout}\nThe lab could not install {what}: {command[0]} failed.")


def write_whole(path: Path, content: bytes, mode: int = 0o644) -> Path:
    """Another process sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_bytes(content)
    partial.chmod(mode)
    return partial.replace(path)
