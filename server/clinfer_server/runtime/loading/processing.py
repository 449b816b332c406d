"""Loading a model that comes as a folder, or that has settings for text or images."""

from collections.abc import Callable
from pathlib import Path

from clinfer.descriptions import NetworkOptions
from clinfer_server.formats.reader import ModelSource
from clinfer_server.runtime.loading.validated_model import ValidatedModel


def validated_with_processing(
    validated: Callable[[ModelSource, NetworkOptions], ValidatedModel],
    source: ModelSource,
    options: NetworkOptions,
) -> ValidatedModel:
    """`validated` does the work for one graph: the model's, and then its resizer's."""
    if not (options.processing or (isinstance(source, Path) and source.is_dir())):
        return validated(source, options)
    from clinfer_server.media.source import ProcessedSource  # Pydantic and Pillow are slow to import.

    processed = ProcessedSource(source, options.processing)
    model = validated(processed, options)
    model.processing = processed.processing(model.inputs)
    if model.processing and (resizer := model.processing.resizer):
        if not model.shapes and (shapes := resizer.open_shapes()):
            model.shapes = [model.complete(shapes)]
        max_batch = 0 if options.max_batch in (0, 1) else None
        own = NetworkOptions(options.backends, precision="fp32", max_batch=max_batch, devices=options.devices)
        model.resizer = validated(resizer.to_onnx(), own)
    return model
