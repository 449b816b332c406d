"""The device and the settings that a loaded network has, wherever they came from."""

from dataclasses import replace

from clinfer.descriptions import NetworkInfo, NetworkOptions
from clinfer_server.runtime.loading.validated_model import ValidatedModel


def with_settings(
    info: NetworkInfo, model: ValidatedModel, options: NetworkOptions, device: str
) -> NetworkInfo:
    settings = {
        "backends": ",".join(model.spec.backends),
        "precision": model.spec.options.precision,
        "max_batch": str(options.max_batch or "auto") if info.batch_axes else "0",
        "fusion": str(options.fusion).lower(),
        "winograd": str(options.winograd).lower(),
    }
    is_on_device = any(workload.backend == "opencl" for workload in info.placement)
    return replace(info, device=device if is_on_device else "", settings=settings)
