"""Choosing the first target that passes its known-answer tests on the device.

The tests run in a worker, so that a kernel that hangs or crashes cannot take the server with it.
"""

import hashlib
import json
import logging
import pickle
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
from clinfer_server.backends.opencl.device.device_context import DeviceCaches
from clinfer_server.backends.opencl.device.messages import excerpt
from clinfer_server.backends.opencl.launch.separate import source_of
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.targets.choice import name_and_tests, with_passing_features
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerTest

log = logging.getLogger(__name__)

_MOST_SECONDS = 300
"""For the whole worker, which also compiles."""
_MOST_RUN_SECONDS = 20


class Verdict(NamedTuple):
    """Only the first two outcomes are cached: the others may be different next time."""

    outcome: Literal["passed", "failed", "aborted", "no room", "no device"]
    reason: str = ""


class CheckJob(NamedTuple):
    device_index: int
    device_label: str
    cache_dir: Path
    target: DeviceTarget
    run_seconds: int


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
    if verdict.outcome in ("failed", "aborted") and (reduced := with_passing_features(target, failure)):
        return Checked(Verdict("passed"), *reduced)
    return Checked(verdict, target, {})


def kernels_of(test: KnownAnswerTest) -> tuple[Schedule, list[Kernel]]:
    scheduled = schedule(test.graph, [test.x], test.generator or test.target, exact=True)
    return scheduled, [generate(spec) for spec in scheduled.specs]


def _verdict(caches: DeviceCaches, target: DeviceTarget, key: str) -> Verdict:
    if saved := caches.verdicts.get(key):
        return Verdict(*json.loads(saved))
    verdict = _run_worker(caches, target)
    if verdict.outcome == "no room":  # a moment's shortage must not cost the quicker kernels for good
        verdict = _run_worker(caches, target)
    if verdict.outcome in ("passed", "failed"):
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


def _run_worker(caches: DeviceCaches, target: DeviceTarget) -> Verdict:
    job = CheckJob(caches.device.index, caches.device.label, caches.cache_dir, target, _MOST_RUN_SECONDS)
    try:
        worker = subprocess.run(
            [*PYTHON, "-m", f"{__name__}_worker"],
            input=pickle.dumps(job),
            env=python_environment(),
            capture_output=True,
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Verdict("aborted", f"it was not done after {_MOST_SECONDS} s")
    except OSError as error:
        return Verdict("no room", f"its process could not start: {error}")
    verdict = Verdict("aborted", "it did not begin")
    for line in worker.stdout.splitlines():
        with suppress(TypeError, ValueError):  # a driver may print there too
            verdict = Verdict(**json.loads(line))
    if verdict.outcome == "passed":
        return verdict
    outcome, reason = verdict
    if status := worker.returncode:
        hang = "the driver hung" if outcome == "no device" else "a kernel hung"
        reason += f": {hang}" if status == -SIGALRM else f": its process ended with status {status}"
    printed = excerpt(worker.stderr.decode(errors="replace"))
    return Verdict(outcome, f"{reason}; the driver printed: {printed}" if printed else reason)
