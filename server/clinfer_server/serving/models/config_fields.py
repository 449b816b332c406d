"""The fields of config.pbtxt that are not followed. One that could change an answer refuses the model."""

from collections.abc import Iterator

from google.protobuf.message import Message

from clinfer.errors import InvalidArgumentError, UnsupportedError
from clinfer_server.serving.oip.model_config_pb2 import ModelConfig

_REFUSED = {
    "batch_input": "the server makes no inputs that describe a batch",
    "batch_output": "ragged outputs are not scattered",
    "input.allow_ragged_batch": "the model would expect a batch's inputs flattened and joined",
    "input.is_shape_tensor": "only TensorRT has shape tensors",
    "output.is_shape_tensor": "only TensorRT has shape tensors",
    "input.is_non_linear_format_io": "only TensorRT has such formats",
    "output.is_non_linear_format_io": "only TensorRT has such formats",
    "model_operations.op_library_filename": "libraries of operators are not loaded",
    "model_repository_agents.agents": "no agent checks or changes a model's files",
    "model_transaction_policy.decoupled": "each request has one reply",
    "sequence_batching.iterative_sequence": "each request has one reply",
    "ensemble_scheduling.step.model_namespace": "all models share one namespace",
}

_NO_DELAY = "a request waits for a batch only while the network is busy"
_REPLICAS = "a network has one replica on each of its `devices`, which the --config file names"
_IGNORED = {
    "cc_model_filenames": "every device gets the default file",
    "dynamic_batching.max_queue_delay_microseconds": _NO_DELAY,
    "dynamic_batching.preferred_batch_size": _NO_DELAY,
    "sequence_batching.direct": _NO_DELAY,
    "sequence_batching.oldest": _NO_DELAY,
    "ensemble_scheduling.max_inflight_requests": "an ensemble runs as one network",
    "instance_group.count": _REPLICAS,
    "instance_group.gpus": _REPLICAS,
    "instance_group.host_policy": _REPLICAS,
    "instance_group.passive": _REPLICAS,
    "instance_group.profile": _REPLICAS,
    "instance_group.rate_limiter": _REPLICAS,
    "instance_group.secondary_devices": _REPLICAS,
    "metric_tags": "the metrics have labels of their own",
    "model_metrics": "the metrics have buckets of their own",
    "optimization": "for float16, set precision in the --config file",
    "parameters": "they tune Triton's backends",
    "response_cache.enable": "every request is run",
    "runtime": "it names one of Triton's libraries",
}


def check_fields(config: ModelConfig) -> None:
    if refused := [f"{path}: {why}" for path, why in _REFUSED.items() if _is_set(config, path)]:
        raise UnsupportedError(f"cannot follow {'; '.join(refused)}")
    if config.max_batch_size < 0:
        raise InvalidArgumentError(f"max_batch_size must not be negative, got {config.max_batch_size}")
    if (config.platform == "ensemble") > config.HasField("ensemble_scheduling"):
        raise InvalidArgumentError("an ensemble needs ensemble_scheduling")


def ignored_fields(config: ModelConfig, name: str) -> Iterator[str]:
    """Each with the reason."""
    yield from (f"{path} ({why})" for path, why in _IGNORED.items() if _is_set(config, path))
    if config.name not in ("", name):
        yield f"name (the network has its folder's, {name!r})"
    if config.model_warmup and config.HasField("sequence_batching"):
        yield "model_warmup (a network with state is warmed with dummy inputs)"


def _is_set(message: Message, path: str) -> bool:
    """In any element, where the path leads through a list."""
    first, _, rest = path.partition(".")
    for field, value in message.ListFields():
        if field.name == first:
            return not rest or any(_is_set(each, rest) for each in (value if field.is_repeated else [value]))
    return False
