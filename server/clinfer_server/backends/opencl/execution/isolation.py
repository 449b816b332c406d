"""Running a job on a device in a process of its own, where a hang or a crash cannot harm the server."""

import json
import pickle
import subprocess
from collections.abc import Callable
from contextlib import suppress
from signal import SIGALRM
from typing import Any, Literal, NamedTuple

from clinfer_server.backends.opencl.device.build_pool import PYTHON, python_environment, was_killed
from clinfer_server.backends.opencl.device.device_context import DeviceCaches, DeviceContext
from clinfer_server.backends.opencl.device.messages import excerpt


class Verdict(NamedTuple):
    outcome: Literal["passed", "failed", "aborted", "timed out", "killed", "no room", "no device"]
    """A job has "failed" if it raised TargetError, and is "aborted" by another error, a crash or a hang."""
    reason: str = ""


def run_isolated(
    caches: DeviceCaches, job: Callable[[DeviceContext], None], seconds: float
) -> tuple[Verdict, dict[str, Any]]:
    """How the job ended, and all that it gave to `report` before then. The job is pickled."""
    device = caches.device
    try:
        worker = subprocess.run(
            [*PYTHON, "-m", f"{__name__}_worker"],
            input=pickle.dumps((device.index, device.label, caches.cache_dir, job)),
            env=python_environment(),
            capture_output=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as expired:
        ending = Verdict("timed out", f"it was not done after {seconds} s")
        return _read(expired.stdout or b"", expired.stderr or b"", ending)
    except OSError as error:
        return Verdict("no room", f"its process could not start: {error}"), {}
    status = worker.returncode
    ending = Verdict(
        "killed" if was_killed(status) else "aborted",
        "a kernel hung" if status == -SIGALRM else f"its process ended with status {status}",
    )
    return _read(worker.stdout, worker.stderr, ending)


def report(**results: object) -> None:
    """For a job: JSON values for its caller. `step` names what it is doing, in case it dies there."""
    print(f"\n{json.dumps(results)}", flush=True)


def _read(stdout: bytes, stderr: bytes, ending: Verdict) -> tuple[Verdict, dict[str, Any]]:
    """`ending` stands if the worker gave no verdict."""
    reported: dict[str, Any] = {}
    for line in stdout.splitlines():
        with suppress(TypeError, ValueError):  # a driver may print there too
            reported |= json.loads(line)
    if "verdict" in reported:
        outcome, reason = reported["verdict"]
    elif reported.get("is_open", True):
        outcome, reason = ending.outcome, f"{reported.get('step', 'starting')}: {ending.reason}"
    else:
        outcome, reason = "no device", "its driver hung or crashed when it was opened"
    if reason and (printed := excerpt(stderr.decode(errors="replace"))):
        reason += f"; the driver printed: {printed}"
    return Verdict(outcome, reason), reported
