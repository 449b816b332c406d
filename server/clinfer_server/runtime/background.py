"""The one thread for work that a request sets off, but does not wait for."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_HEAD_START_SECONDS = 0.005
"""Lets that request's reply go out first, instead of sharing the GIL with the work."""


class BackgroundExecutor(ThreadPoolExecutor):
    def __init__(self) -> None:
        super().__init__(1, "clinfer-background")
        self.submit(lambda: None)  # starts the thread, so that no request has to

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        def job() -> T:
            time.sleep(_HEAD_START_SECONDS)
            return fn(*args, **kwargs)

        return super().submit(job)
