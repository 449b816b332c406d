"""The pool of compile workers, which read models, lower graphs, generate kernels and pack weights.

That is seconds of Python for each network. In the server it would hold the GIL, which every request needs.
"""

import logging
import select
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar, cast

from clinfer.errors import Error, InternalError, ResourceExhaustedError
from clinfer_server.backends.worker.channel import Channel
from clinfer_server.backends.worker.compile_child import serve_jobs
from clinfer_server.backends.worker.idle_pool import IdlePool
from clinfer_server.backends.worker.launcher import ForkServer, Process, describe_end, socket_pair
from clinfer_server.backends.worker.messages import import_modules

log = logging.getLogger(__name__)

T = TypeVar("T")


class CompilePool:
    """Each job under way has a worker of its own, so none waits for another, and a crash fails only one.

    A job and its results are pickled. Weights in a mapped file go by reference.
    """

    def __init__(self, modules: Sequence[str]) -> None:
        """`modules` hold the jobs. The fork server imports them, so that a worker need not."""
        self._modules = modules
        self._fork_server: ForkServer | None = ForkServer.shared()
        self._workers = IdlePool(partial(_CompileWorker, modules))

    def warm_up(self) -> None:
        """Start the fork server without waiting for it, so that it is ready for the first job."""
        ForkServer.shared().launch(self._modules)

    def call(self, function: Callable[[], T]) -> T:
        with self._running(partial(_call, function)) as channel:
            return cast(T, channel.receive())

    @contextmanager
    def conversation(self, job: Callable[[Channel], None]) -> Iterator[Channel]:
        """For a job that exchanges messages with its caller. Each has one end of the channel."""
        with self._running(job) as channel:
            yield channel
            channel.receive()

    def close(self) -> None:
        """Jobs under way finish."""
        self._workers.close()
        self._fork_server = None

    @contextmanager
    def _running(self, job: Callable[[Channel], object]) -> Iterator[Channel]:
        with self._workers.worker() as worker:
            channel, worker.is_busy = worker.channel, True
            channel.has_failed = False
            try:
                channel.send(job)
                yield channel
            except (EOFError, ConnectionError):
                raise worker.reap() from None
            except BaseException:
                worker.is_busy = not channel.has_failed
                raise
            worker.is_busy = False


class _CompileWorker:
    def __init__(self, modules: Sequence[str]) -> None:
        try:
            ours, theirs = socket_pair()
            with theirs:
                try:
                    self._process: Process = ForkServer.shared().fork(
                        "clinfer-compile", partial(import_modules, modules), serve_jobs, [theirs.fileno()]
                    )
                except BaseException:
                    ours.close()
                    raise
        except (EOFError, OSError) as error:
            reason = str(error) or "the server's log has the cause"
            raise ResourceExhaustedError(f"cannot start a compile worker: {reason}") from None
        self.channel = Channel(ours)
        self.is_busy = False

    @property
    def is_ready(self) -> bool:
        if self.is_busy:
            return False
        ended = select.poll()  # an idle worker sends nothing
        ended.register(self.channel.socket, select.POLLIN)
        return not ended.poll(0)

    def reap(self) -> Error:
        status = self._process.end()
        log.warning("a compile worker ended (%s)", describe_end(status))
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            return ResourceExhaustedError("the compile worker was killed, perhaps for lack of memory")
        return InternalError(f"the compile worker crashed on this model ({describe_end(status)})")

    def close(self) -> None:
        self._process.end()
        self.channel.socket.close()


def _call(function: Callable[[], T], channel: Channel) -> T:
    return function()
