"""A closed-loop load generator. It uses processes, since threads would mostly measure the GIL."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from threading import Barrier, BrokenBarrierError
from time import perf_counter
from typing import TypeAlias

import numpy as np

Caller: TypeAlias = Callable[[], AbstractContextManager[Callable[[], object]]]
"""Picklable. In each process it connects, and gives the function to time."""

WARM_UP_SHARE = 0.2

_start: Barrier


@dataclass(frozen=True)
class LoadReport:
    requests: int
    requests_per_second: float
    p50_ms: float
    p90_ms: float
    p99_ms: float


def measure(caller: Caller, processes: int, seconds: float) -> LoadReport:
    """Each process sends its next request as soon as the last is answered."""
    context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin for a while after import
    with ProcessPoolExecutor(processes, context, _remember, (context.Barrier(processes),)) as pool:
        runs = [pool.submit(_time_calls, caller, seconds) for _ in range(processes)]
        latencies = [run.result() for run in runs]
    joined = np.concatenate(latencies)
    rate = sum(len(own) / sum(own) for own in latencies)
    return LoadReport(len(joined), rate, *np.percentile(joined * 1e3, (50, 90, 99)).tolist())


def _remember(start: Barrier) -> None:
    global _start
    _start = start


def _time_calls(caller: Caller, seconds: float) -> list[float]:
    try:
        with caller() as call:
            call()
            _start.wait()
            _repeat(call, seconds * WARM_UP_SHARE)
            return _repeat(call, seconds)
    except BrokenBarrierError:
        return []  # another process failed, and reports why
    except BaseException:
        _start.abort()
        raise


def _repeat(call: Callable[[], object], seconds: float) -> list[float]:
    latencies: list[float] = []
    last = perf_counter()
    end = last + seconds
    while last < end or not latencies:
        call()
        now = perf_counter()
        latencies.append(now - last)
        last = now
    return latencies
