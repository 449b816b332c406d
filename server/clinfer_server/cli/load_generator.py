"""A load generator, closed-loop or at a fixed rate. Clients are processes: threads would time the GIL."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import cycle
from multiprocessing.context import SpawnContext
from random import Random
from threading import BrokenBarrierError
from time import perf_counter, sleep
from typing import Self, TypeAlias

import numpy as np

Call: TypeAlias = Callable[[], object]
Caller: TypeAlias = Callable[[], AbstractContextManager[Call]]
"""Picklable. In a client's process it connects, and gives the function to time."""

WARM_UP_SHARE = 0.2
_WAKING_SECONDS = 0.02
"""From the barrier to the first request that is due, so that every client is awake for it."""
_UNSENT_SAMPLES = 1000


@dataclass(frozen=True)
class Timing:
    """What one client saw, in seconds."""

    latencies: Sequence[float]
    duration: float
    unsent: int = 0
    """Requests that fell due, but that no client was free to send before the end."""
    unsent_waits: tuple[float, float] = (0, 0)
    """How long the last and the first of those had waited when the client stopped."""


@dataclass(frozen=True)
class LoadReport:
    requests: int
    requests_per_second: float
    p50_ms: float
    p90_ms: float
    p99_ms: float


class LoadGenerator:
    """Client processes, each with at most one request in flight. They serve any number of runs."""

    def __init__(self, clients: int) -> None:
        context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin for a while after import
        self._schedule = _Schedule(context, clients)
        self._pool = ProcessPoolExecutor(clients, context, _remember, (self._schedule,))

    def run(self, callers: Sequence[Caller], seconds: float, rate: float | None = None) -> list[Timing]:
        """There is a caller for each client. Without a `rate`, it sends again as soon as it is answered."""
        if len(callers) != self._schedule.barrier.parties:
            raise ValueError(f"expected {self._schedule.barrier.parties} callers, got {len(callers)}")
        self._schedule.barrier.reset()
        runs = [self._pool.submit(_time_calls, caller, seconds, rate) for caller in callers]
        wait(runs)
        return [timing for run in runs if (timing := run.result())]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()


def summarise(timings: Sequence[Timing]) -> LoadReport:
    """A request that was never sent counts with the time that it had waited, or a stall would be hidden."""
    latencies = np.concatenate([timing.latencies for timing in timings])
    unsent = sum(timing.unsent for timing in timings)
    waits = np.linspace(*max(timing.unsent_waits for timing in timings), min(unsent, _UNSENT_SAMPLES))
    weights = np.concatenate([np.ones(len(latencies)), np.full(len(waits), unsent / max(len(waits), 1))])
    percentiles = np.percentile(
        np.concatenate([latencies, waits]) * 1e3, (50, 90, 99), weights=weights, method="inverted_cdf"
    )
    rate = sum(len(timing.latencies) / timing.duration for timing in timings)
    return LoadReport(len(latencies), rate, *percentiles.tolist())


def in_turn(calls: Sequence[Call], seed: int) -> Call:
    """Makes the next of the calls each time. The seed sets their order, so that clients are not in step."""
    if len(calls) == 1:
        return calls[0]
    order = cycle(Random(seed).sample(calls, len(calls)))
    return lambda: next(order)()


class _Schedule:
    """Numbers the requests of all clients, so that whichever client is free sends the next that is due."""

    def __init__(self, context: SpawnContext, clients: int) -> None:
        self.barrier = context.Barrier(clients, _restart_schedule)
        self.start = context.RawValue("d")  # perf_counter is the same clock in every process
        self._taken = context.Value("q")

    def restart(self) -> None:
        self.start.value, self._taken.value = perf_counter() + _WAKING_SECONDS, 0

    def take(self, count: int = 1) -> int:
        """The number of the first request that was taken."""
        with self._taken.get_lock():
            first: int = self._taken.value
            self._taken.value = first + count
        return first


_schedule: _Schedule


def _remember(schedule: _Schedule) -> None:
    global _schedule
    _schedule = schedule


def _restart_schedule() -> None:
    _schedule.restart()


def _time_calls(caller: Caller, seconds: float, rate: float | None) -> Timing | None:
    try:
        with caller() as call:
            call()
            if rate is None:
                _schedule.barrier.wait()
                _closed_loop(call, seconds * WARM_UP_SHARE)
                return _closed_loop(call, seconds)
            _open_loop(call, seconds * WARM_UP_SHARE, rate)
            return _open_loop(call, seconds, rate)
    except BrokenBarrierError:
        return None  # another process failed, and reports why
    except BaseException:
        _schedule.barrier.abort()
        raise


def _closed_loop(call: Call, seconds: float) -> Timing:
    latencies: list[float] = []
    start = last = perf_counter()
    while last < start + seconds or not latencies:
        call()
        now = perf_counter()
        latencies.append(now - last)
        last = now
    return Timing(latencies, last - start)


def _open_loop(call: Call, seconds: float, rate: float) -> Timing:
    """A latency counts from when its request was due, so a wait for a free client is part of it."""
    _schedule.barrier.wait()
    start, planned = _schedule.start.value, max(round(seconds * rate), 1)
    duration = planned / rate
    latencies: list[float] = []
    while (number := _schedule.take()) < planned:
        due, now = start + number / rate, perf_counter()
        if now > start + duration and number > 0:
            others = max(planned - _schedule.take(planned), 0)
            return Timing(latencies, duration, 1 + others, (now - start - duration, now - due))
        if now < due:
            sleep(due - now)
        call()
        latencies.append(perf_counter() - due)
    return Timing(latencies, duration)
