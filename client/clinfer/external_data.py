"""Reads a weight that an ONNX model keeps in another file. That file must be in the model's folder."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from clinfer.errors import ExternalWeightsError, InvalidModelError


def read_external_data(name: str, entries: Mapping[str, str], source: Path | None, most: int) -> memoryview:
    """At most `most` bytes. `source` is the model's path; a model that has none may name no file."""
    location = entries.get("location", "")
    about = f"tensor {name!r} is stored in the external file {location!r}"
    if source is None:
        raise ExternalWeightsError(
            f"{about}, which an uploaded model cannot use; save the model as one file, "
            "or give its path to `clinfer serve`"
        )
    try:
        path = (source.parent / location).resolve()
        # In a download cache, the model and its weights are both links into one store.
        is_linked_alike = path.parent == source.resolve().parent and Path(location).name == location
        if not (path.is_relative_to(source.parent.resolve()) or is_linked_alike):
            raise InvalidModelError(f"{about}, which is outside the model's folder; copy it beside the model")
        if not path.is_file():
            raise InvalidModelError(f"{about}, which is missing; put the weights file beside the model")
        size, offset = path.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", min(most, max(size - offset, 0))))
        if offset < 0 or not 0 <= length <= most:
            raise ValueError("its offset or length does not fit the tensor")
        if offset + length > size:
            raise InvalidModelError(
                f"{about}, which is truncated: it has {size:,} bytes of at least {offset + length:,}"
            )
        return np.fromfile(path, np.uint8, length, offset=offset).data.toreadonly()
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidModelError(f"{about}, which cannot be read: {error}") from None
