"""A checksummed key-value cache on disk. It is disposable: any fault in it is a miss."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32
_MOST_BYTES = 2 << 30


class DiskCache:
    """`scope` is part of every key. Past 2 GiB, opening the cache drops the entries read longest ago."""

    def __init__(self, folder: Path, scope: str) -> None:
        self._folder, self._scope = folder.absolute(), scope  # a worker has another working folder
        with contextlib.suppress(OSError):
            entries = sorted(
                ((entry.stat(), entry) for entry in folder.iterdir()), key=lambda e: -e[0].st_atime
            )
            total = 0
            for status, entry in entries:
                if (total := total + status.st_size) > _MOST_BYTES:
                    entry.unlink()

    def get(self, key: str) -> bytes | None:
        try:
            with self._path(key).open("rb") as file:
                if os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
                    return None  # a program is code, which another user must not be able to plant
                stored = file.read()
        except OSError:
            return None
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return content if hashlib.sha256(content).digest() == digest else None

    def put(self, key: str, content: bytes) -> None:
        with contextlib.suppress(OSError):
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            descriptor, name = tempfile.mkstemp(dir=self._folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(hashlib.sha256(content).digest() + content)
                Path(name).replace(self._path(key))
            finally:
                Path(name).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(f"{self._scope}\n{key}".encode()).hexdigest()
