"""Settings for PoCL, the usual CPU driver. It reads them from the environment; other drivers ignore them."""

import atexit
import contextlib
import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import platformdirs

from clinfer.errors import ResourceExhaustedError
from clinfer_server.backends.cgroups import usable_cores

_ROOM_TO_UNPACK = 16 << 20
_starting = threading.Lock()


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Sets PoCL's environment while the drivers load. The user's own settings take precedence."""
    cores = usable_cores()
    # PoCL would start a thread for each of the machine's cores. All versions obey the older of these names.
    os.environ.setdefault("POCL_MAX_PTHREAD_COUNT", os.environ.get("POCL_CPU_MAX_CU_COUNT", str(cores)))
    # It is steadier with thread i pinned to core i, but containers with quotas would all share those cores.
    if os.sched_getaffinity(0) == set(range(cores)):
        os.environ.setdefault("POCL_AFFINITY", "1")
    # It would compile each kernel again at its first launch, in the threads that run every network.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    with _starting:
        os.environ.update(private := environment())
        try:
            yield
        finally:
            for name in private:
                del os.environ[name]


def environment() -> dict[str, str]:
    """The settings that hold for this process and its build workers, and that no other may inherit."""
    settings = {} if "POCL_CACHE_DIR" in os.environ else _private_folder()
    # Naming its CPU devices hides PoCL's others, so a machine that may have a GPU is left alone.
    has_gpu = any(any(Path("/dev").glob(pattern)) for pattern in ("nvidia*", "nvmap", "dri/render*", "dxg"))
    return (
        settings if has_gpu or "POCL_DEVICES" in os.environ else settings | {"POCL_DEVICES": "pthread basic"}
    )


def is_inline(device_name: str) -> bool:
    """Whether it is the CPU device that runs each command in the thread that enqueues it."""
    return device_name.startswith(("basic-", "cpu-minimal-"))


def check_room() -> None:
    """Before a program is built: PoCL aborts the process if it could not write the whole of it."""
    with contextlib.suppress(KeyError, OSError):
        folder = (os.environ | environment())["POCL_CACHE_DIR"]
        if (free := shutil.disk_usage(folder).free) < _ROOM_TO_UNPACK:
            raise ResourceExhaustedError(
                f"the disk of the server's cache has {free:,} bytes free, and the OpenCL driver needs "
                f"{_ROOM_TO_UNPACK:,} there to build kernels"
            )


@cache
def _private_folder() -> dict[str, str]:
    """PoCL unpacks each program into a folder, and aborts if a file there is damaged. So it gets a new one.

    The user's cache is preferred because the temporary folder often forbids executable files.
    """
    try:
        folder = tempfile.mkdtemp(dir=_shared_root())
    except OSError:
        try:
            folder = tempfile.mkdtemp(prefix="clinfer-")
        except OSError:  # nothing can be written, which a GPU's driver does not mind
            return {}
    atexit.register(_remove, folder, os.getpid())
    return {"POCL_CACHE_DIR": folder}


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(folder, ignore_errors=True)


def _shared_root() -> Path:
    """Each process locks it for life. One that finds itself alone clears what killed ones have left."""
    root = platformdirs.user_cache_path("clinfer") / "unpacked"
    root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    root.mkdir(mode=0o700, exist_ok=True)
    lock = os.open(root, os.O_RDONLY)
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for left in root.iterdir():
            shutil.rmtree(left, ignore_errors=True)
    fcntl.flock(lock, fcntl.LOCK_SH)
    return root
