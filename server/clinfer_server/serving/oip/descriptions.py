"""What the protocol says about a network: its metadata, configuration and statistics."""

import json
from collections.abc import Collection, Sequence
from copy import deepcopy

from clinfer.descriptions import NetworkInfo
from clinfer_server.runtime import NetworkStatistics
from clinfer_server.serving.metrics.request_log import Requests
from clinfer_server.serving.models.config_file import batch_axis, dtype_of
from clinfer_server.serving.models.interface import completed
from clinfer_server.serving.models.loader import Served
from clinfer_server.serving.oip import inference_pb2 as pb
from clinfer_server.serving.oip.model_config_pb2 import ModelConfig
from clinfer_server.serving.oip.tensors import datatype_of

PLATFORM = "clinfer"


def metadata(
    network: NetworkInfo, served: Served | None, versions: Sequence[str]
) -> pb.ModelMetadataResponse:
    described = config(network, served)
    reply = pb.ModelMetadataResponse(name=described.name, versions=versions, platform=PLATFORM)
    for tensors, fields in ((reply.inputs, described.input), (reply.outputs, described.output)):
        for field in fields:
            datatype = datatype_of(field.name, dtype_of(field.name, field.data_type))
            tensors.add(name=field.name, datatype=datatype, shape=(*batch_axis(described), *field.dims))
    return reply


def config(network: NetworkInfo, served: Served | None) -> ModelConfig:
    """The model's config.pbtxt, completed. Without a max_batch_size, the dims are whole shapes."""
    interface = served.interface if served else None
    written = interface.config if interface else ModelConfig()
    is_whole = interface and interface.declares_tensors
    reply = deepcopy(written) if is_whole else completed(written, network.inputs, network.outputs)
    reply.name = served.name if served else network.name
    if not (reply.platform or reply.backend):
        reply.platform = reply.backend = PLATFORM
    if network.state is not None:
        reply.sequence_batching.SetInParent()
    for key, value in _properties(network, interface.labels if interface else ()).items():
        if key not in reply.parameters:
            reply.parameters[key].string_value = value
    return reply


def statistics(
    network: NetworkStatistics, name: str, version: str, transports: Sequence[Requests]
) -> pb.ModelStatistics:
    succeeded = sum(requests.statuses["OK"] for requests in transports)
    failed = sum(sum(requests.statuses.values()) for requests in transports) - succeeded
    failed_seconds = sum(requests.failed_seconds for requests in transports)
    seconds = sum(requests.seconds for requests in transports) - failed_seconds

    def took(seconds: float) -> pb.StatisticDuration:
        return pb.StatisticDuration(count=succeeded, ns=max(round(seconds * 1e9), 0))

    return pb.ModelStatistics(
        name=name,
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


def _properties(network: NetworkInfo, with_label_file: Collection[str]) -> dict[str, str]:
    """The model's metadata, and what the protocol's description of a tensor has no field for."""
    properties = dict(network.metadata)
    for info in (*network.inputs, *network.outputs):
        if info.alias:
            properties[f"{info.name}.alias"] = info.alias
        if info.labels and info.name not in with_label_file:
            properties[f"{info.name}.labels"] = json.dumps(info.labels, ensure_ascii=False)
    return properties
