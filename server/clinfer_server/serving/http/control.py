"""The routes that run no workload. Each is a gRPC method, with its messages in JSON."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from google.protobuf import json_format
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1.health_pb2 import HealthCheckResponse

from clinfer.errors import InvalidArgumentError
from clinfer_server.serving import native
from clinfer_server.serving.grpc import health
from clinfer_server.serving.http.replies import Reply, json_reply
from clinfer_server.serving.http.requests import Schema, read_json
from clinfer_server.serving.oip import inference

_NOT_READY = 400
"""The protocol says false with a 4xx status."""


class _Fields(Schema, extra="allow"):
    parameters: dict[str, Any] | None = None


def _as_json(message: Message) -> dict[str, Any]:
    """As Triton writes it. Protobuf's own JSON would put 64-bit numbers in quotes."""

    def value(field: Any, given: Any) -> object:
        if field.enum_type:
            return field.enum_type.values_by_number[given].name
        return _as_json(given) if field.message_type else given

    fields: dict[str, Any] = {}
    field: Any
    for field in message.DESCRIPTOR.fields:
        given = getattr(message, field.name)
        if isinstance(given, Mapping):
            of_values = field.message_type.fields_by_name["value"]
            fields[field.name] = {str(key): value(of_values, each) for key, each in given.items()}
        elif field.is_repeated:
            fields[field.name] = [value(field, each) for each in given]
        elif not field.has_presence or message.HasField(field.name):
            fields[field.name] = value(field, given)
    return fields


def _whole(reply: Message) -> Reply:
    return json_reply(_as_json(reply))


class Control(NamedTuple):
    method: MethodDescriptor
    write: Callable[[Any], Reply] = _whole
    is_public: bool = False
    """Whether it needs no token."""

    @property
    def grpc_path(self) -> str:
        return f"/{self.method.containing_service.full_name}/{self.method.name}"

    def request(self, from_path: Mapping[str, str], body: bytes) -> bytes:
        """No parameter's value is ever read, so only their names are passed on."""
        given = read_json(_Fields, body or b"{}")
        names: dict[str, Any] = {name: {} for name in given.parameters or ()}
        fields = {**(given.model_extra or {}), "parameters": names, **from_path}
        message = GetMessageClass(self.method.input_type)()
        try:
            return json_format.ParseDict(fields, message, ignore_unknown_fields=True).SerializeToString()
        except json_format.ParseError as error:
            raise InvalidArgumentError(str(error)) from None

    def parse(self, reply: bytes) -> Message:
        return GetMessageClass(self.method.output_type).FromString(reply)


def _readiness(is_ready: bool) -> Reply:
    return json_reply({"ready": is_ready}, 200 if is_ready else _NOT_READY)


def _openai_model(network: Any) -> dict[str, object]:
    return {"id": network.name, "object": "model", "created": 0, "owned_by": "clinfer"}


def _openai_models(reply: Any) -> Reply:
    return json_reply({"object": "list", "data": list(map(_openai_model, reply.networks))})


def _regions(reply: Any) -> Reply:
    return json_reply(list(map(_as_json, reply.regions.values())))


_OIP, _OWN = inference.DESCRIPTOR.methods_by_name, native.DESCRIPTOR.methods_by_name
_CHECK = health.DESCRIPTOR.methods_by_name["Check"]

MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
METADATA = Control(_OIP["ModelMetadata"])
_OF_A_MODEL = {
    "": METADATA,
    "/ready": Control(_OIP["ModelReady"], lambda reply: _readiness(reply.ready)),
    "/config": Control(_OIP["ModelConfig"], lambda reply: _whole(reply.config)),
    "/stats": Control(_OIP["ModelStatistics"]),
}
_SYSTEM, _CUDA, _REGION = "/v2/systemsharedmemory", "/v2/cudasharedmemory", "/region/{name}"

GET: dict[str, Control] = {
    "/v2": Control(_OIP["ServerMetadata"]),
    "/v2/health/live": Control(_CHECK, lambda _: json_reply({"live": True}), is_public=True),
    "/v2/health/ready": Control(
        _CHECK, lambda reply: _readiness(reply.status == HealthCheckResponse.SERVING), is_public=True
    ),
    "/v2/models/stats": Control(_OIP["ModelStatistics"]),
    **{model + rest: control for model in MODEL_PATHS for rest, control in _OF_A_MODEL.items()},
    f"{_SYSTEM}/status": Control(_OIP["SystemSharedMemoryStatus"], _regions),
    f"{_SYSTEM}{_REGION}/status": Control(_OIP["SystemSharedMemoryStatus"], _regions),
    "/v1/models": Control(_OWN["ListNetworks"], _openai_models),
    "/v1/models/{network}": Control(_OWN["GetNetwork"], lambda reply: json_reply(_openai_model(reply))),
}
POST: dict[str, Control] = {
    "/v2/repository/index": Control(
        _OIP["RepositoryIndex"], lambda reply: json_reply(_as_json(reply)["models"])
    ),
    "/v2/repository/models/{model_name}/load": Control(_OIP["RepositoryModelLoad"]),
    "/v2/repository/models/{model_name}/unload": Control(_OIP["RepositoryModelUnload"]),
    f"{_SYSTEM}{_REGION}/register": Control(_OIP["SystemSharedMemoryRegister"]),
    f"{_SYSTEM}{_REGION}/unregister": Control(_OIP["SystemSharedMemoryUnregister"]),
    f"{_SYSTEM}/unregister": Control(_OIP["SystemSharedMemoryUnregister"]),
    f"{_CUDA}{_REGION}/unregister": Control(_OIP["CudaSharedMemoryUnregister"]),
    f"{_CUDA}/unregister": Control(_OIP["CudaSharedMemoryUnregister"]),
}
