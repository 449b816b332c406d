"""Choosing the first target that passes its known-answer tests on the device.

The tests run in a worker, so that a kernel that hangs or crashes cannot take the server with it.
"""

import hashlib
import json
import logging
import signal
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from clinfer import __version__
from clinfer.errors import UnsupportedError
from clinfer_server.backends.cgroups import usable_cores
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.schedule import Schedule, schedule
from clinfer_server.backends.opencl.device.device_context import DeviceCaches, DeviceContext
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.execution.isolation import Verdict, report, run_isolated
from clinfer_server.backends.opencl.execution.plan import OpenCLPlan
from clinfer_server.backends.opencl.launch.program import source_of
from clinfer_server.backends.opencl.targets.base import DeviceTarget, TargetError
from clinfer_server.backends.opencl.targets.choice import name_and_tests, with_passing_features
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerTest
from clinfer_server.backends.protocol import HostTensor
from clinfer_server.backends.worker.compile_pool import CompilePool

log = logging.getLogger(__name__)

_MOST_SECONDS = 300
"""For the whole worker, which also compiles."""
_MOST_RUN_SECONDS = 20
_FAULTS = ("failed", "aborted", "timed out")
"""The outcomes that one feature's kernels may have caused."""


class Checked(NamedTuple):
    verdict: Verdict
    target: DeviceTarget
    """Without the features that were dropped."""
    dropped: Mapping[str, str]
    """Why each of those failed."""


def first_passing(caches: DeviceCaches, targets: Sequence[DeviceTarget]) -> DeviceTarget:
    """Logs a warning if it is not the first, or lacks a feature. Raises UnsupportedError if there is none."""
    failures: list[str] = []
    for offered in targets:
        (outcome, reason), target, dropped = check(caches, offered)
        name, _ = name_and_tests(target)
        # A shortage is no reason to give up the device: it may be over by the time a network is loaded.
        if outcome == "no room" and offered is targets[-1]:
            if isinstance(target, GpuTarget) and target.hardware.features:
                dropped = dict.fromkeys(sorted(target.hardware.features), f"it is unchecked: {reason}")
                target = target.with_features(())
        elif outcome == "no device":
            raise UnsupportedError(reason)
        elif outcome != "passed":
            failures.append(f"the {name} kernels did not pass their check ({reason})")
            continue
        if failures:
            log.warning("using the slower %s kernels, since %s", name, "; and ".join(failures))
        for feature, why in dropped.items():
            log.warning("not using %s on this device, since %s", feature, why)
        return target
    raise UnsupportedError("; and ".join(failures))


def check(caches: DeviceCaches, target: DeviceTarget) -> Checked:
    """If its tests fail, it is tried with one feature after another, and keeps those that pass."""
    verdicts: dict[str, Verdict] = {}

    def verdict_on(each: DeviceTarget) -> Verdict:
        tests = name_and_tests(each)[1]
        try:
            key = _key(caches, each, tests)
        except Exception as error:  # the next target may still be able to write its kernels
            return Verdict("aborted", repr(error))
        verdicts[key] = verdicts.get(key) or _verdict(caches, each, key)
        return verdicts[key]

    def failure(each: DeviceTarget) -> str | None:
        outcome, reason = verdict_on(each)
        return None if outcome == "passed" else reason

    verdict = verdict_on(target)
    if verdict.outcome in _FAULTS and (reduced := with_passing_features(target, failure)):
        return Checked(Verdict("passed"), *reduced)
    return Checked(verdict, target, {})


def kernels_of(test: KnownAnswerTest) -> tuple[Schedule, list[Kernel]]:
    scheduled = schedule(test.graph, [test.x], test.generator or test.target, exact=True)
    return scheduled, [generate(spec) for spec in scheduled.specs]


def _verdict(caches: DeviceCaches, target: DeviceTarget, key: str) -> Verdict:
    if saved := caches.verdicts.get(key):
        return Verdict(*json.loads(saved))
    job = partial(_run_tests, target, _MOST_RUN_SECONDS)
    verdict, _ = run_isolated(caches, job, _MOST_SECONDS)
    if verdict.outcome == "no room":  # a moment's shortage must not cost the quicker kernels for good
        verdict, _ = run_isolated(caches, job, _MOST_SECONDS)
    if verdict.outcome in ("passed", "failed"):  # the others may be different next time
        caches.verdicts.put(key, json.dumps(verdict).encode())
    return verdict


def _key(caches: DeviceCaches, target: DeviceTarget, tests: Sequence[KnownAnswerTest]) -> str:
    """All that the verdict depends on, beyond the device and driver that are the cache's scope."""
    sources = [
        *(source_of(kernel.as_text()) for test in tests for kernel in kernels_of(test)[1]),
        *sorted(file.read_text() for file in Path(__file__).parents[1].rglob("*.cl")),
    ]
    digest = hashlib.sha256("".join(sources).encode()).hexdigest()
    return f"{__version__} {cl.VERSION_TEXT} {type(target).__name__} {bool(caches.device.inline)} {digest}"


def _run_tests(target: DeviceTarget, run_seconds: int, context: DeviceContext) -> None:
    """The worker's job."""
    _, tests = name_and_tests(target)
    with ThreadPoolExecutor(usable_cores()) as pool:
        plans = list(pool.map(partial(_plan, context), tests))
    for test, plan in zip(tests, plans, strict=True):
        report(step=test.name)
        signal.alarm(run_seconds)  # it ends this process
        check_answers(test, plan)


def check_answers(test: KnownAnswerTest, plan: OpenCLPlan) -> None:
    """Raises TargetError if one is wrong. The second run finds the first one's counters and results."""
    for x in (test.x, test.x[::-1].copy()):
        (found,), expected = plan.run([HostTensor(x)], [None]).outputs, test.answer(x)
        error = np.abs(found - expected).max() / np.abs(expected).max()
        if not error <= test.tolerance:  # nor may it be NaN
            raise TargetError(f"{test.name} gave a wrong result: its relative error is {error:.2g}")


def _plan(context: DeviceContext, test: KnownAnswerTest) -> OpenCLPlan:
    """Raises TargetError if the plan would not take the path that the test is meant for."""
    scheduled, kernels = kernels_of(test)
    executable = OpenCLExecutable(context, scheduled.graph, test.target, CompilePool(()))
    plan = executable.instantiate(executable.build(scheduled, kernels), [test.x])
    assert plan is not None
    kernels = executable.as_built(scheduled, kernels)
    uses = {text: any(text in kernel.body for kernel in kernels) for text in test.instructions}
    uses["enough local memory"] = max(kernel.local_bytes for kernel in kernels) >= test.least_local_bytes
    uses["the persistent kernel"] = not test.is_persistent or plan.count_launches() == 1 < len(kernels)
    uses["the intended device"] = plan.compiled.context is ((test.is_inline and context.inline) or context)
    if unused := [what for what, is_used in uses.items() if not is_used]:
        raise TargetError(f"{test.name} did not use {' or '.join(unused)}")
    return plan
