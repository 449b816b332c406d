"""What the protocol says about a network: its metadata, configuration and statistics."""

import json
from collections.abc import Sequence

from clinfer.descriptions import NetworkInfo
from clinfer.tensor_info import TensorInfo
from clinfer_server.runtime import NetworkStatistics
from clinfer_server.serving.metrics.request_log import Requests
from clinfer_server.serving.oip import inference_pb2 as pb
from clinfer_server.serving.oip.model_config_pb2 import ModelConfig
from clinfer_server.serving.oip.tensors import datatype_of

PLATFORM = "clinfer"


def metadata(network: NetworkInfo, version: str) -> pb.ModelMetadataResponse:
    reply = pb.ModelMetadataResponse(name=network.name, versions=[version], platform=PLATFORM)
    for described, infos in ((reply.inputs, network.inputs), (reply.outputs, network.outputs)):
        for info in infos:
            described.add(name=info.name, datatype=datatype_of(info.name, info.dtype), shape=_dims(info))
    return reply


def config(network: NetworkInfo) -> ModelConfig:
    """With no max_batch_size, which tells a client that the dims are whole shapes."""
    reply = ModelConfig(name=network.name, platform=PLATFORM, backend=PLATFORM)
    for key, value in _properties(network).items():
        reply.parameters[key].string_value = value
    for described, infos in ((reply.input, network.inputs), (reply.output, network.outputs)):
        for info in infos:
            datatype = datatype_of(info.name, info.dtype).replace("BYTES", "STRING")
            described.add(name=info.name, data_type=f"TYPE_{datatype}", dims=_dims(info))
    return reply


def statistics(
    network: NetworkStatistics, version: str, transports: Sequence[Requests]
) -> pb.ModelStatistics:
    succeeded = sum(requests.statuses["OK"] for requests in transports)
    failed = sum(sum(requests.statuses.values()) for requests in transports) - succeeded
    failed_seconds = sum(requests.failed_seconds for requests in transports)
    seconds = sum(requests.seconds for requests in transports) - failed_seconds

    def took(seconds: float) -> pb.StatisticDuration:
        return pb.StatisticDuration(count=succeeded, ns=max(round(seconds * 1e9), 0))

    return pb.ModelStatistics(
        name=network.name,
        version=version,
        inference_count=succeeded,
        execution_count=max(succeeded - network.batched_requests, 0) + network.batches,
        inference_stats=pb.InferStatistics(
            success=took(seconds),
            fail=pb.StatisticDuration(count=failed, ns=round(failed_seconds * 1e9)),
            queue=took(network.queue_seconds),
            compute_infer=took(seconds - network.queue_seconds),
            # These are not timed apart, but perf_analyzer aborts unless all three counts agree.
            compute_input=took(0),
            compute_output=took(0),
        ),
    )


def _properties(network: NetworkInfo) -> dict[str, str]:
    """The model's metadata, and what the protocol's description of a tensor has no field for."""
    properties = dict(network.metadata)
    for info in (*network.inputs, *network.outputs):
        if info.alias:
            properties[f"{info.name}.alias"] = info.alias
        if info.labels:
            properties[f"{info.name}.labels"] = json.dumps(info.labels, ensure_ascii=False)
    return properties


def _dims(info: TensorInfo) -> list[int]:
    """The protocol cannot say that a rank is open."""
    return [-1] if info.shape is None else [size if isinstance(size, int) else -1 for size in info.shape]
