"""The devices and the settings that a loaded network has, wherever they came from."""

from collections.abc import Sequence
from dataclasses import replace

from clinfer.descriptions import NetworkInfo, NetworkOptions
from clinfer_server.runtime.devices import OpenDevice
from clinfer_server.runtime.loading.validated_model import ValidatedModel


def with_settings(info: NetworkInfo, model: ValidatedModel, options: NetworkOptions) -> NetworkInfo:
    settings = {
        "backends": ",".join(model.spec.backends),
        "precision": model.spec.options.precision,
        "max_batch": str(options.max_batch or "auto") if info.batch_axes else "0",
        "fusion": str(options.fusion).lower(),
        "winograd": str(options.winograd).lower(),
    }
    return replace(info, settings=settings)


def with_devices(info: NetworkInfo, devices: Sequence[OpenDevice], *, has_choice: bool) -> NetworkInfo:
    """Names may repeat, so a runtime with a choice of devices also gives their indices."""
    indices = {"devices": ",".join(str(each.index) for each in devices)} if has_choice and devices else {}
    return replace(
        info, device=", ".join(each.name for each in devices), settings={**info.settings, **indices}
    )
