"""The search for the tile family that suits one network. A family sets the layout of all its weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from time import monotonic

import numpy as np

from clinfer import __version__
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.device.disk_cache import DiskCache
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.execution.plan import OpenCLPlan
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.tuning.families import LEAST_ROUNDS, by_family, describe, quickest
from clinfer_server.backends.opencl.tuning.trials import CANDIDATE_FAULTS, all_agree, run
from clinfer_server.graph import Graph

_SMALLEST_WEIGHTS = 256


@dataclass(frozen=True)
class FamilyResult:
    name: str
    seconds: float | None = None
    """Of all the network's kernels."""
    is_chosen: bool = False
    fault: str | None = None


def with_tuned_family(tunings: DiskCache, graph: Graph, target: DeviceTarget) -> DeviceTarget:
    candidates = by_family(target)
    saved = tunings.get(_key(graph, target)) if len(candidates) > 1 else None
    return candidates.get(saved.decode(), target) if saved else target


@contextmanager
def quickest_family(
    network: OpenCLExecutable, inputs: Sequence[Array], seconds: float
) -> Iterator[tuple[OpenCLExecutable, list[FamilyResult]]]:
    """The network with the family that wins, which is saved. None is begun after so many seconds."""
    (own, _), *others = by_family(network.target).items()
    if not others or not seconds or not _weight_shapes(network.graph):
        yield network, []
        return
    deadline, inputs = monotonic() + seconds, list(map(_varied, inputs))
    executables, plans = {own: network}, {own: network.plan(inputs, specialise=True)}
    expected, _ = run(plans[own], inputs)
    rejected = []
    with ExitStack() as stack:
        for name, target in others:
            executable = OpenCLExecutable(network.context, network.graph, target, network.workers)
            executables[name] = stack.enter_context(closing(executable))
            trial = _try(executable, inputs, expected) if monotonic() < deadline else "there was no time"
            if isinstance(trial, str):
                rejected.append(FamilyResult(name, fault=trial))
            else:
                plans[name] = trial
        rounds = [
            [sum(run(p, inputs, timed=True)[1]) for p in plans.values()] for _ in range(2 * LEAST_ROUNDS)
        ]
        times = dict(zip(plans, np.maximum(rounds, 1).T / 1e9, strict=True))
        if (best := quickest(times)) != own:
            network.context.tunings.put(_key(network.graph, network.target), best.encode())
        timed = [FamilyResult(name, float(np.median(each)), name == best) for name, each in times.items()]
        yield executables[best], timed + rejected


def _try(
    executable: OpenCLExecutable, inputs: Sequence[Array], expected: Sequence[Array]
) -> OpenCLPlan | str:
    """Its plan, or why it does not count."""
    try:
        plan = executable.plan(inputs, specialise=True)
        found, _ = run(plan, inputs)
    except CANDIDATE_FAULTS as error:
        return str(error)
    return plan if all_agree(found, expected, executable.target) else "its results differ"


def _varied(example: Array) -> Array:
    """Equal values would hide a wrong index. A few floats may be scales or bounds, so they are kept."""
    if example.dtype.kind != "f" or example.size < _SMALLEST_WEIGHTS:
        return example
    return np.random.default_rng(0).random(example.shape, np.float32).astype(example.dtype)


def _key(graph: Graph, target: DeviceTarget) -> str:
    return f"{__version__} {describe(target)} {_weight_shapes(graph)}"


def _weight_shapes(graph: Graph) -> list[tuple[int, ...]]:
    """They identify a network also after its rewrite for batches, which must share its packed weights."""
    return sorted({w.shape for w in graph.constants.values() if w.ndim > 1 and w.size >= _SMALLEST_WEIGHTS})
