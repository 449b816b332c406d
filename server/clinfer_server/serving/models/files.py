"""The files that a load reads, and how to tell that they have changed or are being written."""

import fcntl
import os
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from clinfer_server.media import folders
from clinfer_server.serving.models.config_file import CONFIG
from clinfer_server.serving.models.config_options import STATE_FOLDER, WARM_UP_FOLDER
from clinfer_server.serving.models.versions import Choice, Model, has_model_suffix

Stamp: TypeAlias = dict[Path, tuple[int, ...]]
"""For each file that exists, numbers that any write or replacement changes. The last is its ctime, in ns."""

_MAX_DEPTH = 4
_WEIGHT_SUFFIXES = (".data", ".onnx_data", ".bin", ".weights")


def files_of(choice: Choice, model: Model) -> Iterator[Path]:
    if folder := choice.folder:
        yield folder / CONFIG
        yield from (
            folder / output.label_filename for output in choice.config.output if output.label_filename
        )
        for name in (model.version, WARM_UP_FOLDER, STATE_FOLDER):
            yield from _files_under(folder / name)
    elif os.path.isdir(model.path):  # noqa: PTH112
        with suppress(OSError):
            yield from folders.files(model.path)
    else:
        yield model.path
        yield from _weights_beside(model.path)


def stamp_of(files: Iterable[Path]) -> Stamp:
    stamp: Stamp = {}
    for file in files:
        with suppress(OSError):
            status = file.stat()
            stamp[file] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamp


def is_open_for_writing(file: Path) -> bool | None:
    """By any process. None if Linux does not say: it tells only the file's owner, and not over NFS.

    It refuses a read lease for just that reason.
    """
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        # A writer that came during the lease would send SIGIO, which ends a process. This one is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return None if _is_remote(descriptor) else True
    except OSError:
        return None
    else:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return False
    finally:
        os.close(descriptor)


def _is_remote(descriptor: int) -> bool:
    """These file systems also refuse a lease that their server has not granted."""
    device = os.fstat(descriptor).st_dev
    mount = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (nfs|cifs|smb)"
    return bool(re.search(mount.encode(), Path("/proc/self/mountinfo").read_bytes(), re.MULTILINE))


def _files_under(folder: Path, depth: int = _MAX_DEPTH) -> Iterator[Path]:
    """Hidden files too: rsync writes one, and then renames it."""
    with suppress(OSError):
        for entry in list(folder.iterdir()):
            if not entry.is_dir():
                yield entry
            elif depth and entry.name[0] != ".":
                yield from _files_under(entry, depth - 1)


def _weights_beside(model: Path) -> Iterator[Path]:
    """ONNX's external weights, by the names that exporters give them."""
    with suppress(OSError):
        for entry in list(model.parent.iterdir()):
            is_weights = entry.name.startswith(model.name) or entry.suffix in _WEIGHT_SUFFIXES
            if is_weights and entry.name.startswith(model.stem) and not has_model_suffix(entry):
                yield entry
