"""Timing several implementations in alternating turns, and comparing their answers."""

import math
import time
from statistics import median

import numpy as np

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}
"""The largest `distance` between right answers, at each precision."""


def distance(outputs, expected):
    """The largest error of any output: absolute for integers, and a relative norm for floats."""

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
    """Each contender's median ms in its best round. They alternate, so that drift affects all alike."""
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
