"""A loaded network as its config.pbtxt presents it to callers of the Open Inference Protocol."""

import math
from collections.abc import Mapping, Sequence

from clinfer.descriptions import NetworkInfo
from clinfer.errors import InvalidArgumentError, UnsupportedError
from clinfer.tensor_info import TensorInfo
from clinfer_server.runtime.queue_policy import QueuePolicy
from clinfer_server.serving.models.config_file import batch_axis, data_type_of
from clinfer_server.serving.models.config_tensors import declared, dims_of
from clinfer_server.serving.oip.model_config_pb2 import ModelConfig, ModelQueuePolicy


class Interface:
    """Made only if the config agrees with the network."""

    def __init__(
        self, config: ModelConfig, network: NetworkInfo, labels: Mapping[str, Sequence[str]]
    ) -> None:
        inputs, outputs = network.bare_inputs or network.inputs, network.bare_outputs or network.outputs
        self.declares_tensors = bool(config.max_batch_size or config.input or config.output)
        """If it does not, callers see the model's own."""
        self.listed_outputs: dict[str, None] = dict.fromkeys(field.name for field in config.output)
        self.labels = labels
        self._preprocessed = {info.name for info in network.inputs} - {info.name for info in inputs}
        unchecked = {info.name for info in inputs if info.shape is None} - {
            each.name for each in config.input
        }
        self.config = config = completed(config, inputs, outputs) if self.declares_tensors else config
        self.inputs, self.outputs = declared(config, "input"), declared(config, "output")
        for field in config.input:
            if field.optional and not _named(inputs, field.name):
                raise UnsupportedError(
                    f"cannot follow input.optional: {field.name!r} is no input; initializers are fixed"
                )
        for direction, tensors, infos in (("input", self.inputs, inputs), ("output", self.outputs, outputs)):
            for name, tensor in tensors.items():
                if not (info := _named(infos, name)):
                    raise InvalidArgumentError(
                        f"config.pbtxt lists the {direction} {name!r}; "
                        f"the model has {[info.name for info in infos]}"
                    )
                tensor.check_against(info)
        for name in unchecked:  # dims cannot say that a rank is open
            self.inputs.pop(name, None)
        self.reshaped_outputs = {name: each for name, each in self.outputs.items() if each.dims != each.shape}
        batching = config.dynamic_batching
        if batching.priority_levels and not 1 <= batching.default_priority_level <= batching.priority_levels:
            raise InvalidArgumentError(f"default_priority_level must be from 1 to {batching.priority_levels}")
        self.has_queue_policies = bool(batching.priority_levels) or batching.HasField("default_queue_policy")

    def describes(self, inputs: Mapping[str, object]) -> bool:
        """Whether a request has the tensors that the config is about, and not text or images for them."""
        return self.declares_tensors and self._preprocessed.isdisjoint(inputs)

    def queue_policy(self, priority: int, timeout: float) -> tuple[QueuePolicy, float]:
        """For a request's own priority and timeout. Also returns that timeout, unless the policy took it."""
        batching = self.config.dynamic_batching
        default = batching.default_priority_level
        level = priority if 0 < priority <= batching.priority_levels else default
        stated = batching.priority_queue_policy.get(level, batching.default_queue_policy)
        seconds = stated.default_timeout_microseconds / 1e6 or math.inf
        if stated.allow_timeout_override:
            seconds, timeout = min(seconds, timeout), math.inf
        delays = stated.timeout_action == ModelQueuePolicy.DELAY
        return QueuePolicy(level - default, seconds, delays, stated.max_queue_size or math.inf), timeout


def completed(
    config: ModelConfig, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> ModelConfig:
    """With the model's inputs that it leaves out, and with the model's outputs if it lists none."""
    whole, batch = ModelConfig(), batch_axis(config)
    whole.CopyFrom(config)
    listed = {field.name for field in config.input}
    unlisted = [info for info in inputs if not listed & {info.name, info.alias}]
    for fields, infos in ((whole.input, unlisted), (whole.output, () if config.output else outputs)):
        for info in infos:
            dims = dims_of(info)[0 if info.shape is None else len(batch) :]
            field = fields.add(name=info.name, data_type=data_type_of(info), dims=dims)
            if batch and not field.dims:  # Triton's dims are never empty
                field.dims.append(1)
                field.reshape.SetInParent()
    for fields, infos in ((whole.input, inputs), (whole.output, outputs)):
        for field in fields:
            # Triton takes and returns a scalar in the dims that are listed.
            scalar = (found := _named(infos, field.name)) and found.shape == ()
            if scalar and not batch and set(field.dims) == {1}:
                field.reshape.SetInParent()
    return whole


def _named(infos: Sequence[TensorInfo], name: str) -> TensorInfo | None:
    return next((info for info in infos if name in (info.name, info.alias)), None)
