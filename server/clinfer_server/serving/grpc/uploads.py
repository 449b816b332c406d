"""Models that callers send."""

import io
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager

from clinfer.descriptions import NetworkOptions
from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire.messages import options_from_proto
from clinfer_server.backends.budget import Budget

MAX_MODEL_BYTES = 2**31 - 1
"""The most that an ONNX or TFLite file can hold."""

MAX_HELD_BYTES = 8 << 30
"""Of all uploads that are arriving, waiting or being loaded."""

SILENCE_SECONDS = 30.0
"""An upload that holds memory is ended once it has taken this long over a step, or up to twice as long."""

_STEP_BYTES = 1 << 20


class Uploads:
    """Bytes count once they have come, so an upload that stalls holds nothing that it has not sent."""

    def __init__(self, threads: Executor, most_bytes: int = MAX_HELD_BYTES) -> None:
        self._threads = threads
        self._budget = Budget(
            most_bytes, "uploads in progress may total {limit:,} bytes; try again when one has been loaded"
        )

    @contextmanager
    def receive(
        self, parts: Iterator[pb.ModelUpload], end: Callable[[], object]
    ) -> Iterator[tuple[str, bytes, NetworkOptions]]:
        """As bytes, never as a file: only a model that the operator names may refer to other files."""
        first = next(parts, None)
        if first is None or not first.HasField("header"):
            raise InvalidArgumentError("an upload starts with a header")
        header, model, counted = first.header, io.BytesIO(), 0
        _check_size(header.size)
        arrived = threading.Event()

        def end_if_silent() -> None:
            before = counted
            while not arrived.wait(SILENCE_SECONDS):
                if before == (before := counted):
                    end()

        with ExitStack() as held:
            held.callback(arrived.set)
            for part in parts:
                if not part.HasField("chunk"):
                    raise InvalidArgumentError("after its header, an upload holds only chunks")
                model.write(part.chunk)
                _check_size(size := model.tell())
                if size - counted >= _STEP_BYTES:
                    held.enter_context(self._budget.holding(size - counted))
                    if not counted:
                        self._threads.submit(end_if_silent)
                    counted = size
            arrived.set()
            if header.size not in (0, model.tell()):  # a cancelled upload can look like one that ended
                raise InvalidArgumentError(
                    f"the upload's header announced {header.size} bytes, got {model.tell()}"
                )
            yield header.name, model.getvalue(), options_from_proto(header.options)


def _check_size(size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise ResourceExhaustedError(
            f"an uploaded model may have {MAX_MODEL_BYTES} bytes; give a larger one to `clinfer serve`"
        )
