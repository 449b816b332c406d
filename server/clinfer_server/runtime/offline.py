"""Generating a model's kernels for a named device, which need not be present."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from clinfer.descriptions import NetworkInfo, NetworkOptions
from clinfer_server.backends.opencl.offline import GeneratedKernel, OfflineBackend, OfflineExecutable
from clinfer_server.backends.opencl.targets.named_devices import named_target
from clinfer_server.runtime.engine import Engine
from clinfer_server.runtime.loading.warm_up import retry_with_fallback
from clinfer_server.runtime.settings import Settings


class Generated(NamedTuple):
    info: NetworkInfo
    kernels: dict[str, GeneratedKernel]
    """By name. Workloads with equal kernels share one."""


def generate_for(device: str, path: Path, settings: Settings, options: NetworkOptions) -> Generated:
    """For the first shapes in the options, or else for a guess."""
    backend = OfflineBackend(named_target(device, portable=settings.portable))
    options = replace(options, backends=options.backends or settings.backends)
    with closing(Engine(replace(settings, backends=["reference"]))) as engine:  # it opens no device
        model = engine.validated_on(backend, path.stem, path, options)
        pipeline, report = retry_with_fallback(model.spec, model.preview)
        with closing(pipeline):
            kernels = {
                each.kernel.name: each
                for stage in pipeline.stages
                if isinstance(stage.executable, OfflineExecutable)
                for each in stage.executable.kernels([report.values[name] for name in stage.graph.inputs])
            }
            return Generated(model.describe(pipeline, report), kernels)
