"""Tuning the OpenCL parts of a network."""

from typing import NamedTuple

from clinfer.descriptions import Shape
from clinfer.errors import UnsupportedError
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.tuning.search import Tuner, TuningResult
from clinfer_server.backends.protocol import Progress
from clinfer_server.runtime.loading.validated_model import ValidatedModel
from clinfer_server.runtime.loading.warm_up import preview, retry_with_fallback


class Tuned(NamedTuple):
    shapes: dict[str, Shape]
    findings: list[TuningResult]


def tune(model: ValidatedModel, seconds: float, progress: Progress | None) -> Tuned:
    """Tune for the model's first listed shapes, or else for a guess. The parts share the time equally."""
    pipeline, report = retry_with_fallback(model.spec, lambda each: preview(each, model.shapes))
    try:
        parts = [s.executable for s in pipeline.stages if isinstance(s.executable, OpenCLExecutable)]
        if not parts:
            raise UnsupportedError(
                "no node runs on OpenCL, so there is nothing to tune; see `clinfer inspect`"
            )
        tuners = (Tuner(part, [report.values[name] for name in part.graph.inputs]) for part in parts)
        findings = [finding for tuner in tuners for finding in tuner.tune(seconds / len(parts), progress)]
    finally:
        pipeline.close()
    return Tuned({info.name: report.values[info.name].shape for info in model.inputs}, findings)
