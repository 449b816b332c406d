"""The worker of `target_check`: it runs one target's known-answer tests, and prints the verdict."""

import json
import logging
import pickle
import signal
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

from clinfer.errors import DeviceError, Error, NotFoundError, ResourceExhaustedError
from clinfer_server.backends.cgroups import usable_cores
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.device.discovery import select_device
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.execution.plan import OpenCLPlan
from clinfer_server.backends.opencl.execution.target_check import CheckJob, Verdict, kernels_of
from clinfer_server.backends.opencl.targets.base import TargetError
from clinfer_server.backends.opencl.targets.choice import name_and_tests
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerTest
from clinfer_server.backends.protocol import HostTensor
from clinfer_server.backends.worker.compile_pool import CompilePool

_MOST_OPENING_SECONDS = 60


def main() -> None:
    logging.disable()  # the verdict says it all
    job: CheckJob = pickle.load(sys.stdin.buffer)
    try:
        with closing(_open(job)) as context:
            _check(context, name_and_tests(job.target)[1], job.run_seconds)
        verdict = Verdict("passed")
    except _NoDeviceError as error:
        verdict = Verdict("no device", str(error))
    except TargetError as error:
        verdict = Verdict("failed", str(error))
    except (MemoryError, ResourceExhaustedError) as error:
        verdict = Verdict("no room", str(error) or "the host has too little memory")
    except Exception as error:
        verdict = Verdict("aborted", str(error) if isinstance(error, Error) else repr(error))
    _report(verdict)


class _NoDeviceError(Exception):
    pass


def _report(verdict: Verdict) -> None:
    """The last one stands, so each step first reports what holds if the process dies in it."""
    print(f"\n{json.dumps(verdict._asdict())}", flush=True)


def _open(job: CheckJob) -> DeviceContext:
    _report(Verdict("no device", "it could not be opened"))
    signal.alarm(_MOST_OPENING_SECONDS)
    try:
        device = select_device(str(job.device_index))
        if device.label != job.device_label:
            raise NotFoundError("the drivers list other devices in a new process")
        return DeviceContext(device, job.cache_dir)
    except (DeviceError, NotFoundError) as error:
        raise _NoDeviceError(error) from error
    finally:
        signal.alarm(0)


def _check(context: DeviceContext, tests: Sequence[KnownAnswerTest], run_seconds: int) -> None:
    _report(Verdict("aborted", "building"))
    with ThreadPoolExecutor(usable_cores()) as pool:
        plans = list(pool.map(partial(_plan, context), tests))
    for test, plan in zip(tests, plans, strict=True):
        _report(Verdict("aborted", test.name))
        # The second run finds the first one's counters and results in memory.
        for x in (test.x, test.x[::-1].copy()):
            signal.alarm(run_seconds)  # it ends this process, even if the server has gone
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


if __name__ == "__main__":
    main()
