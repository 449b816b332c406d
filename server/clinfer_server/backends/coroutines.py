"""Coroutines, with which one thread keeps several runs on a device and reads requests meanwhile.

Threads that share the GIL spend more time handing it over than a short run takes. These are greenlets, so
the code between a scheduler and the driver is the same on a thread and in a coroutine.
"""

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Generic, NoReturn, TypeVar, cast

from greenlet import getcurrent, greenlet

from clinfer_server.backends.run_slot import WouldWaitError

T = TypeVar("T")


class _Coroutine(greenlet):
    """It calls one function after another, since a new one has to map memory for its frames."""

    is_ready: Callable[[], bool] | None = None
    """Set while it is suspended."""
    suspended_at = 0.0

    def __init__(self) -> None:
        super().__init__(_call_each)
        self.caller = getcurrent()


def in_coroutine() -> bool:
    return type(getcurrent()) is _Coroutine


def suspend_until(is_ready: Callable[[], bool]) -> None:
    """Only in a coroutine. It may be resumed early, so a blocking wait must follow."""
    current = getcurrent()
    assert isinstance(current, _Coroutine)
    current.is_ready, current.suspended_at = is_ready, monotonic()
    current.caller.switch([None])


def check_may_block() -> None:
    """Call it before a long wait, which in a coroutine would hold up the others or wait for one of them."""
    if in_coroutine():
        raise WouldWaitError


class Coroutines(Generic[T]):
    """Those of one thread. A step gives the function's result if it has ended, and otherwise None."""

    def __init__(self) -> None:
        self.suspended: list[_Coroutine] = []
        self._idle: list[_Coroutine] = []

    def start(self, function: Callable[[], T | None]) -> T | None:
        """The first step. The function must not raise."""
        return self._step(self._idle.pop() if self._idle else _Coroutine(), [function])

    def next_step(self, *, only_ready: bool = True) -> Callable[[], T | None] | None:
        """That of the coroutine which has waited longest. Whoever takes it must run it."""
        for coroutine in self.suspended:
            if not only_ready or (coroutine.is_ready and coroutine.is_ready()):
                self.suspended.remove(coroutine)
                coroutine.is_ready = None
                return partial(self._step, coroutine, [])
        return None

    def _step(self, coroutine: _Coroutine, functions: list[Callable[[], T | None]]) -> T | None:
        results: list[T | None] = coroutine.switch(functions)
        (self.suspended if coroutine.is_ready else self._idle).append(coroutine)
        return results.pop()


def _call_each(functions: list[Callable[[], object]]) -> NoReturn:
    """The lists are emptied, so that an idle coroutine keeps no finished request alive."""
    caller = cast(_Coroutine, getcurrent()).caller
    while True:
        functions = caller.switch([functions.pop()()])
