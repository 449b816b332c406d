"""An ensemble's config.pbtxt, with each step resolved to a model of the repository."""

from collections.abc import Sequence
from pathlib import Path

from clinfer.errors import Error, InvalidArgumentError, UnsupportedError
from clinfer_server.formats.ensemble import Ensemble, EnsembleStep
from clinfer_server.serving.models.catalog import Catalog
from clinfer_server.serving.models.config_fields import check_fields
from clinfer_server.serving.models.config_tensors import declared, read_labels
from clinfer_server.serving.models.versions import Model
from clinfer_server.serving.oip.model_config_pb2 import ModelEnsembling

_MAX_STEPS = 1024
"""With those of the ensembles inside it, which could otherwise multiply."""


def source_of(catalog: Catalog, name: str, model: Model) -> Path | Ensemble:
    """The model's file, unless it is an ensemble."""
    return _source(catalog, [name], model, [])


def labels_of(catalog: Catalog, name: str) -> dict[str, tuple[str, ...]]:
    """By output. An ensemble's inherit those of the step that makes them. It must have no cycle."""
    choice, labels = catalog.choices[name], dict[str, tuple[str, ...]]()
    for step in choice.config.ensemble_scheduling.step:
        inner = labels_of(catalog, step.model_name)
        labels |= {outer: inner[own] for own, outer in step.output_map.items() if own in inner}
    return labels | (read_labels(choice.config, choice.folder) if choice.folder else {})


def _source(catalog: Catalog, trail: Sequence[str], model: Model, seen: list[str]) -> Path | Ensemble:
    """`trail` is the model's name, after those of the ensembles that it is in. `seen` gathers the steps."""
    config = catalog.choices[trail[-1]].config
    if model.fault:
        raise InvalidArgumentError(model.fault)
    check_fields(config)
    if not config.HasField("ensemble_scheduling"):
        return model.path
    inputs, outputs = declared(config, "input"), declared(config, "output")
    if not (outputs and config.ensemble_scheduling.step):
        raise InvalidArgumentError("an ensemble needs an output and a step")
    steps = tuple(_step(catalog, trail, step, seen) for step in config.ensemble_scheduling.step)
    return Ensemble(steps, tuple(tensor.info for tensor in inputs.values()), tuple(outputs))


def _step(
    catalog: Catalog, trail: Sequence[str], step: ModelEnsembling.Step, seen: list[str]
) -> EnsembleStep:
    seen.append(name := step.model_name)
    try:
        if name in trail:
            raise InvalidArgumentError("an ensemble cannot contain itself")
        if len(seen) > _MAX_STEPS:
            raise UnsupportedError(f"an ensemble has at most {_MAX_STEPS} steps")
        source = _source(catalog, [*trail, name], _model_of(catalog, step), seen)
        config = catalog.choices[name].config
        if config.HasField("sequence_batching"):
            raise UnsupportedError("a step cannot have sequence_batching")
        tensors = (*declared(config, "input").values(), *declared(config, "output").values())
    except Error as error:
        raise type(error)(f"step {name!r}: {error}") from None
    reshapes = {each.name: (each.dims, each.shape) for each in tensors if each.dims != each.shape}
    return EnsembleStep(name, source, dict(step.input_map), dict(step.output_map), reshapes)


def _model_of(catalog: Catalog, step: ModelEnsembling.Step) -> Model:
    if not (choice := catalog.choices.get(step.model_name)) or not choice.models:
        why = choice and choice.why_none
        raise InvalidArgumentError(why or f"there is no such model; there are {catalog.names}")
    versions = {int(model.version): model for model in choice.models}
    if step.model_version > 0 and step.model_version not in versions:
        raise InvalidArgumentError(f"version {step.model_version} does not serve; {sorted(versions)} do")
    return versions.get(step.model_version, choice.models[0])
