"""Tuning the OpenCL parts of a network."""

from typing import NamedTuple

from clinfer.descriptions import Shape
from clinfer.errors import UnsupportedError
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.tuning.search import Finding, Tuner
from clinfer_server.backends.protocol import Progress
from clinfer_server.runtime.loading.validated_model import Blueprint
from clinfer_server.runtime.loading.warm_up import preview, settle


class Tuned(NamedTuple):
    shapes: dict[str, Shape]
    findings: list[Finding]


def tune(blueprint: Blueprint, seconds: float, progress: Progress | None) -> Tuned:
    """For the first of the blueprint's shapes, or else for a guess. The parts share the time equally."""
    pipeline, survey = settle(blueprint.recipe, lambda each: preview(each, blueprint.shapes))
    try:
        parts = [s.executable for s in pipeline.stages if isinstance(s.executable, OpenCLExecutable)]
        if not parts:
            raise UnsupportedError(
                "no node runs on OpenCL, so there is nothing to tune; see `clinfer inspect`"
            )
        tuners = (Tuner(part, [survey.values[name] for name in part.graph.inputs]) for part in parts)
        findings = [finding for tuner in tuners for finding in tuner.tune(seconds / len(parts), progress)]
    finally:
        pipeline.close()
    return Tuned({info.name: survey.values[info.name].shape for info in blueprint.inputs}, findings)
