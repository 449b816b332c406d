"""Timing contenders fairly on a busy machine, and comparing their answers."""

import math
import time
from statistics import median

import numpy as np


def distance(outputs, expected):
    """The worst output's: in steps for integers, and as a relative norm for floats."""

    def of(actual, wanted):
        difference = actual.astype(np.float64) - wanted
        if wanted.dtype.kind != "f":
            return np.abs(difference).max()
        return np.linalg.norm(difference) / max(
            np.linalg.norm(wanted.astype(np.float64)), np.finfo(np.float32).tiny
        )

    return np.max([of(outputs[name], wanted) for name, wanted in expected.items()])


def wait_for_quiet():
    """A peer's threads spin for a while after a call, which would take the cores from the next contender."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return


def take_turns(calls, rounds, seconds):
    """Each contender's median ms in its best round. A slow spell of the machine falls on all of them."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            wait_for_quiet()
            call()
            times, end = [], time.perf_counter() + seconds
            while (start := time.perf_counter()) < end or len(times) < 3:
                call()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], median(times) * 1e3)
    return best
