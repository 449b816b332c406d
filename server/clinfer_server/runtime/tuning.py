"""Tuning the OpenCL parts of a network."""

from time import monotonic
from typing import NamedTuple

from clinfer.descriptions import Shape
from clinfer.errors import UnsupportedError
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.execution.segments.executable import SegmentedExecutable
from clinfer_server.backends.opencl.tuning.family_search import FamilyResult, quickest_family
from clinfer_server.backends.opencl.tuning.search import Tuner, TuningResult
from clinfer_server.backends.protocol import Progress
from clinfer_server.runtime.loading.validated_model import ValidatedModel
from clinfer_server.runtime.loading.warm_up import preview, retry_with_fallback
from clinfer_server.runtime.stage import Stage


class Tuned(NamedTuple):
    shapes: dict[str, Shape]
    families: list[FamilyResult]
    findings: list[TuningResult]


def tune(model: ValidatedModel, seconds: float, progress: Progress | None) -> Tuned:
    """Tune for the model's first listed shapes, or else for a guess. The parts share the time equally."""
    pipeline, report = retry_with_fallback(model.spec, lambda each: preview(each, model.shapes))
    try:
        parts = [part for stage in pipeline.stages for part in _tunable(stage)]
        if not parts:
            raise UnsupportedError(
                "no node runs on OpenCL, so there is nothing to tune; see `clinfer inspect`"
            )
        families: list[FamilyResult] = []
        findings: list[TuningResult] = []
        share = seconds / len(parts)
        for part in parts:
            inputs, deadline = [report.values[name] for name in part.graph.inputs], monotonic() + share
            with quickest_family(part, inputs, share / 2) as (executable, timed):
                families += timed
                findings += Tuner(executable, inputs).tune(max(share / 2, deadline - monotonic()), progress)
    finally:
        pipeline.close()
    return Tuned({info.name: report.values[info.name].shape for info in model.inputs}, families, findings)


def _tunable(stage: Stage) -> list[OpenCLExecutable]:
    """Of a part in segments, those that read only the part's inputs: a detector's backbone is one."""
    executable = stage.executable
    if isinstance(executable, SegmentedExecutable):
        return [each for each in executable.executables if {*each.graph.inputs} <= {*stage.graph.inputs}]
    return [executable] if isinstance(executable, OpenCLExecutable) else []
