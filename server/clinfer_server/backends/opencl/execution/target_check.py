"""Choosing the first target that passes its known-answer tests on the device.

The tests run in a worker, so that a kernel that hangs or crashes cannot take the server with it.
"""

import hashlib
import json
import logging
import pickle
import subprocess
import textwrap
from collections.abc import Sequence
from pathlib import Path
from signal import SIGALRM
from typing import Literal, NamedTuple

import pyopencl as cl

from clinfer import __version__
from clinfer.errors import UnsupportedError
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.schedule import Schedule, schedule
from clinfer_server.backends.opencl.device.build_pool import PYTHON, python_environment
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.launch.separate import source_of
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.targets.choice import name_and_tests
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerTest

log = logging.getLogger(__name__)

_MOST_SECONDS = 300
"""For the whole worker, which also compiles."""
_MOST_RUN_SECONDS = 20
_LONGEST_REASON = 1000


class Verdict(NamedTuple):
    """Only the first two outcomes are cached: the others may be different next time."""

    outcome: Literal["passed", "failed", "aborted", "no room"]
    reason: str = ""


def first_passing(context: DeviceContext, targets: Sequence[DeviceTarget]) -> DeviceTarget:
    """Logs one warning if it is not the first. Raises UnsupportedError if there is none."""
    failures: list[str] = []
    for target in targets:
        name, tests = name_and_tests(target)
        outcome, reason = _verdict(context, target, tests)
        # A shortage is no reason to give up the device: it may be over by the time a network is loaded.
        if outcome == "passed" or (outcome == "no room" and target is targets[-1]):
            if failures:
                log.warning("using the slower %s kernels, since %s", name, "; and ".join(failures))
            return target
        failures.append(f"the {name} kernels did not pass their check ({reason})")
    raise UnsupportedError(f"{context.device.name} cannot be used: {'; and '.join(failures)}")


def kernels_of(test: KnownAnswerTest) -> tuple[Schedule, list[Kernel]]:
    scheduled = schedule(test.graph, [test.x], test.generator or test.target, exact=True)
    return scheduled, [generate(spec) for spec in scheduled.specs]


def _verdict(context: DeviceContext, target: DeviceTarget, tests: Sequence[KnownAnswerTest]) -> Verdict:
    try:
        key = _key(context, target, tests)
    except Exception as error:  # the next target may still be able to write its kernels
        return Verdict("aborted", repr(error))
    if saved := context.verdicts.get(key):
        return Verdict(*json.loads(saved))
    verdict = _run_worker(context, target)
    if verdict.outcome == "no room":  # a moment's shortage must not cost the quicker kernels for good
        verdict = _run_worker(context, target)
    if verdict.outcome in ("passed", "failed"):
        context.verdicts.put(key, json.dumps(verdict).encode())
    return verdict


def _key(context: DeviceContext, target: DeviceTarget, tests: Sequence[KnownAnswerTest]) -> str:
    """All that the verdict depends on, beyond the device and driver that are the cache's scope."""
    sources = [
        *(source_of(kernel.as_text()) for test in tests for kernel in kernels_of(test)[1]),
        *sorted(file.read_text() for file in Path(__file__).parents[1].rglob("*.cl")),
    ]
    digest = hashlib.sha256("".join(sources).encode()).hexdigest()
    return f"{__version__} {cl.VERSION_TEXT} {type(target).__name__} {bool(context.inline)} {digest}"


def _run_worker(context: DeviceContext, target: DeviceTarget) -> Verdict:
    try:
        worker = subprocess.run(
            [*PYTHON, "-m", f"{__name__}_worker"],
            input=pickle.dumps((context.device.index, context.cache_dir, target, _MOST_RUN_SECONDS)),
            env=python_environment(),
            capture_output=True,
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Verdict("aborted", f"it was not done after {_MOST_SECONDS} s")
    except OSError as error:
        return Verdict("no room", f"its process could not start: {error}")
    try:
        outcome, reason = json.loads(worker.stdout.splitlines()[-1])  # a driver may print there too
    except (IndexError, TypeError, ValueError):
        outcome, is_hang = "aborted", worker.returncode == -SIGALRM
        reason = "a kernel hung" if is_hang else f"its process ended with status {worker.returncode}"
    messages = worker.stderr.decode(errors="replace")
    return Verdict(outcome, reason and textwrap.shorten(f"{reason}\n{messages}", _LONGEST_REASON))
