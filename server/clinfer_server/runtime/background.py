"""The threads for work that a request sets off, but does not wait for."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from clinfer_server.backends.cgroups import usable_cores

T = TypeVar("T")

_HEAD_START_SECONDS = 0.005
"""Lets that request's reply go out first, instead of sharing the GIL with the work."""
_CORES_FOR_A_THREAD, _MOST_THREADS = 4, 4
"""Each keeps a compiler busy, and most cores must be left to requests."""


class BackgroundExecutor(ThreadPoolExecutor):
    def __init__(self) -> None:
        threads = min(max(usable_cores() // _CORES_FOR_A_THREAD, 1), _MOST_THREADS)
        super().__init__(threads, "clinfer-background")
        self.submit(lambda: None)  # starts a thread, so that no request has to

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        def job() -> T:
            time.sleep(_HEAD_START_SECONDS)
            return fn(*args, **kwargs)

        return super().submit(job)
