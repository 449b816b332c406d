"""Models that callers send."""

import mmap
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from clinfer.descriptions import NetworkOptions
from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire.messages import options_from_proto
from clinfer_server.backends.budget import Budget
from clinfer_server.formats.reader import LARGE_FILE
from clinfer_server.graph.pages import map_file

MAX_MODEL_BYTES = 2**31 - 1
"""The most that an ONNX or TFLite file can hold."""

MAX_HELD_BYTES = 8 << 30
"""Of all uploads that are arriving, waiting or being loaded."""

SILENCE_SECONDS = 30.0
"""An upload that holds memory is ended once it has taken this long over a step, or up to twice as long."""

_STEP_BYTES = 1 << 20


class _Received:
    """An upload's bytes: in a nameless file for as long as that takes them, and else in memory.

    A load would copy them to such a file anyway. Touching new memory is slow, so the GIL is released.
    """

    def __init__(self, file: IO[bytes] | None) -> None:
        self._file = file
        self._memory = mmap.mmap(-1, _STEP_BYTES, flags=mmap.MAP_PRIVATE)
        self.size = 0

    def append(self, chunk: bytes) -> None:
        if self._file:
            with suppress(OSError):
                if self._file.write(chunk) == len(chunk):
                    self.size += len(chunk)
                    return
            self._move_to_memory(self._file)
        start, self.size = self.size, self.size + len(chunk)
        if self.size > len(self._memory):
            self._memory.resize(self.size + self.size // 4)
        np.frombuffer(self._memory, np.uint8)[start : self.size] = np.frombuffer(chunk, np.uint8)

    def view(self) -> memoryview:
        return memoryview(map_file(self._file) if self._file and self.size else self._memory)[: self.size]

    def _move_to_memory(self, file: IO[bytes]) -> None:
        size, self.size, self._file = self.size, 0, None
        with file:
            for start in range(0, size, _STEP_BYTES):
                self.append(os.pread(file.fileno(), min(_STEP_BYTES, size - start), start))


class Uploads:
    """Bytes count once they have come, so an upload that stalls holds nothing that it has not sent."""

    def __init__(
        self, threads: Executor, most_bytes: int = MAX_HELD_BYTES, folder: Path | None = None
    ) -> None:
        """Large uploads go to `folder`."""
        self._threads, self._folder = threads, folder
        self._budget = Budget(
            most_bytes, "uploads in progress may total {limit:,} bytes; try again when one has been loaded"
        )

    @contextmanager
    def receive(
        self, parts: Iterator[pb.ModelUpload], end: Callable[[], object]
    ) -> Iterator[tuple[str, memoryview, NetworkOptions]]:
        """As bytes, never as a file: only a model that the operator names may refer to other files."""
        first = next(parts, None)
        if first is None or not first.HasField("header"):
            raise InvalidArgumentError("an upload starts with a header")
        header, counted = first.header, 0
        _check_size(header.size)
        arrived = threading.Event()

        def end_if_silent() -> None:
            before = counted
            while not arrived.wait(SILENCE_SECONDS):
                if before == (before := counted):
                    end()

        with ExitStack() as held:
            held.callback(arrived.set)
            model = _Received(self._file_for(header.size, held))
            for part in parts:
                if not part.HasField("chunk"):
                    raise InvalidArgumentError("after its header, an upload holds only chunks")
                model.append(part.chunk)
                _check_size(size := model.size)
                if size - counted >= _STEP_BYTES:
                    held.enter_context(self._budget.holding(size - counted))
                    if not counted:
                        self._threads.submit(end_if_silent)
                    counted = size
            arrived.set()
            if header.size not in (0, model.size):  # a cancelled upload can look like one that ended
                raise InvalidArgumentError(
                    f"the upload's header announced {header.size} bytes, got {model.size}"
                )
            yield header.name, model.view(), options_from_proto(header.options)

    def _file_for(self, size: int, held: ExitStack) -> IO[bytes] | None:
        if self._folder and size >= LARGE_FILE:
            with suppress(OSError):
                return held.enter_context(tempfile.TemporaryFile(buffering=0, dir=self._folder))
        return None


def _check_size(size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise ResourceExhaustedError(
            f"an uploaded model may have {MAX_MODEL_BYTES} bytes; give a larger one to `clinfer serve`"
        )
