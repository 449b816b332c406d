"""A network's options as its config.pbtxt sets them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from clinfer.descriptions import NetworkOptions, SequenceControl, Shape
from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array
from clinfer_server.runtime.batching.policy import DEFAULT_MAX_ROWS
from clinfer_server.runtime.signature import check_size
from clinfer_server.serving.models.config_file import batch_axis, dtype_of, file_in, read_tensor
from clinfer_server.serving.models.config_tensors import OPEN, DeclaredTensor, declared
from clinfer_server.serving.oip.model_config_pb2 import (
    ModelConfig,
    ModelInstanceGroup,
    ModelSequenceBatching,
    ModelWarmup,
)

WARM_UP_FOLDER, STATE_FOLDER = "warmup", "initial_state"

_MAX_SAMPLE_BYTES = 1 << 30
_Control = ModelSequenceBatching.Control
_CONTROLS: dict[int, Literal["start", "end", "ready", "id"]] = {
    _Control.CONTROL_SEQUENCE_START: "start",
    _Control.CONTROL_SEQUENCE_END: "end",
    _Control.CONTROL_SEQUENCE_READY: "ready",
    _Control.CONTROL_SEQUENCE_CORRID: "id",
}


def options_of(
    config: ModelConfig, folder: Path, defaults: NetworkOptions, on_cpu: Mapping[str, Any]
) -> NetworkOptions:
    """What the command line sets, in `defaults`, stays. `on_cpu` are the options that use no GPU."""
    options = defaults
    # A higher ceiling would only have the load warm up with huge batches. Those that gain stay below it.
    if 0 < config.max_batch_size < DEFAULT_MAX_ROWS and defaults.max_batch is None:
        options = replace(options, max_batch=config.max_batch_size)
    if {group.kind for group in config.instance_group} == {ModelInstanceGroup.KIND_CPU}:
        options = replace(options, **on_cpu)
    if config.HasField("sequence_batching"):
        return _with_state(options, config, folder)
    return replace(options, shapes=_shapes_to_warm(config))


def recorded_samples(
    config: ModelConfig, folder: Path, tensors: Mapping[str, DeclaredTensor]
) -> dict[str, dict[str, Array]]:
    """The warm-up samples that read a file, by name. Dummy inputs stand in for the others."""
    samples: dict[str, dict[str, Array]] = {}
    for sample in _samples(config):
        if not any(field.input_data_file for field in sample.inputs.values()):
            continue
        samples[sample.name] = inputs = {}
        for name, shape in _shapes_of(sample, config, tensors).items():
            field = sample.inputs[name]
            dtype = dtype_of(name, field.data_type)
            check_size(f"model_warmup's {name!r}", dtype, shape, _MAX_SAMPLE_BYTES)
            inputs[name] = np.full(shape, "" if dtype.hasobject else 0, dtype)
            if field.input_data_file:
                path = file_in(folder / WARM_UP_FOLDER, field.input_data_file, "input_data_file")
                inputs[name][...] = read_tensor(path, dtype, shape[len(batch_axis(config)) :])
    return samples


def _samples(config: ModelConfig) -> list[ModelWarmup]:
    if config.HasField("sequence_batching"):
        return []
    return [sample for sample in config.model_warmup if sample.batch_size]


def _shapes_to_warm(config: ModelConfig) -> list[dict[str, Shape]]:
    """Those of model_warmup, or else one row if the dims leave nothing open."""
    if samples := _samples(config):
        listed = [_shapes_of(sample, config, declared(config, "input")) for sample in samples]
        return [shapes for index, shapes in enumerate(listed) if shapes not in listed[:index]]
    if any(field.optional for field in config.input):
        return []
    row = batch_axis(config, 1)
    shapes = {name: (*row, *tensor.shape[len(row) :]) for name, tensor in declared(config, "input").items()}
    return [shapes] if shapes and not any(OPEN in shape for shape in shapes.values()) else []


def _shapes_of(
    sample: ModelWarmup, config: ModelConfig, inputs: Mapping[str, DeclaredTensor]
) -> dict[str, Shape]:
    shapes = {}
    for name, field in sorted(sample.inputs.items()):
        shape = (*batch_axis(config, sample.batch_size), *field.dims)
        try:
            if min(shape, default=0) < 0:
                raise InvalidArgumentError(f"input {name!r} needs fixed dims, got {list(field.dims)}")
            shapes[name] = inputs[name].for_model(shape) if name in inputs else shape
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"model_warmup {sample.name!r}: {error}") from None
    return shapes


def _with_state(options: NetworkOptions, config: ModelConfig, folder: Path) -> NetworkOptions:
    sequences = config.sequence_batching
    return replace(
        options,
        state={state.input_name: state.output_name for state in sequences.state},
        initial_state={state.input_name: _initial(state, config, folder) for state in sequences.state},
        returned_state={state.output_name for state in sequences.state}
        & {each.name for each in config.output},
        sequence_idle_seconds=sequences.max_sequence_idle_microseconds / 1e6 or None,
        sequence_controls={field.name: _control(field) for field in sequences.control_input},
    )


def _initial(state: ModelSequenceBatching.State, config: ModelConfig, folder: Path) -> Array:
    """As in Triton, an open size starts as 1 where no initial_state is given."""
    name, dtype = state.input_name, dtype_of(state.input_name, state.data_type)
    unstated = ModelSequenceBatching.InitialState(dims=[1 if size == OPEN else size for size in state.dims])
    initial, *others = state.initial_state or [unstated]
    shape = (*batch_axis(config, 1), *initial.dims)
    if others or min(shape, default=0) < 0:
        raise InvalidArgumentError(f"state {name!r} takes one initial_state, with fixed dims")
    check_size(f"state {name!r}", dtype, shape, _MAX_SAMPLE_BYTES)
    if initial.data_file:
        return read_tensor(file_in(folder / STATE_FOLDER, initial.data_file, "data_file"), dtype, shape)
    return np.full(shape, "" if dtype.hasobject else 0, dtype)


def _control(field: ModelSequenceBatching.ControlInput) -> SequenceControl:
    if len(field.control) == 1 and (kind := _CONTROLS.get((control := field.control[0]).kind)):
        values = [*control.int32_false_true, *control.fp32_false_true, *control.bool_false_true]
        if kind == "id":
            return SequenceControl(kind)
        if len(values) == 2:
            return SequenceControl(kind, (values[0], values[1]))
    raise InvalidArgumentError(
        f"control_input {field.name!r} needs one control, with a false and a true value"
    )
