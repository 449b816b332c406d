"""ModelInfer and ModelStreamInfer. As in `clinfer.wire`, raw tensors stay out of the protobuf library."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import grpc

from clinfer.descriptions import NetworkInfo, Shape
from clinfer.errors import Error, InvalidArgumentError, UnsupportedError
from clinfer.tensor_info import Array, DType
from clinfer.wire import status
from clinfer.wire.fields import Buffer, parse, prefix, split
from clinfer.wire.workloads import MAX_FIELDS, check_total
from clinfer_server.runtime import Engine, RegionSlice
from clinfer_server.serving.grpc.streams import ended
from clinfer_server.serving.metrics.request_log import RequestLog
from clinfer_server.serving.models.repository import Repository
from clinfer_server.serving.oip import inference_pb2 as pb
from clinfer_server.serving.oip import tensors
from clinfer_server.serving.oip.regions import Regions, Registered, find

Parameters = Mapping[str, pb.InferParameter]

_REGION = "shared_memory_region"
_CLASSES = "classification"
_RAW_INPUTS = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUTS = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_STREAMED = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
_FINAL = pb.ModelInferResponse(
    parameters={"triton_final_response": pb.InferParameter(bool_param=True)}
).SerializeToString()


class Inference:
    def __init__(self, engine: Engine, repository: Repository, regions: Regions, log: RequestLog) -> None:
        self._engine = engine
        self._repository = repository
        self._regions = regions
        self._log = log

    def answer(
        self, message: Buffer, context: grpc.ServicerContext, transport: str, arrived: float, deadline: float
    ) -> list[Buffer]:
        """The pieces of a ModelInferResponse. Raises only clinfer's errors."""
        name = ""
        try:
            request, raw = _read(message)
            name = request.model_name
            network, version = self._repository.served(name, request.model_version)
            if "sequence_id" in request.parameters:
                raise UnsupportedError("sequences are not kept; pass a model's state as inputs and outputs")
            if timeout := _number(request.parameters, "timeout"):
                deadline = min(deadline, arrived + timeout / 1e6)
            operands = _Operands(self._regions, context)
            inputs, outputs = operands.inputs(request, raw), operands.outputs(request, network)
            results = self._engine.enqueue(
                name, inputs, outputs, deadline, ended(context), None, context.peer()
            )
            reply = _write(request, version, _classified(request, network, results))
        except Exception as exception:
            raise self._log.record_failure(name, transport, arrived, exception) from None
        self._log.record(name, transport, arrived)
        return reply


class StreamHandler:
    """Answers the requests of one stream. A failure is a reply too, and the stream goes on."""

    def __init__(self, inference: Inference, context: grpc.ServicerContext) -> None:
        self._inference = inference
        self._context = context

    def request_id(self, message: Buffer) -> int:
        """Triton's clients may leave ids out and rely on the order, so requests run one after another."""
        return 0

    def handle(
        self, message: Buffer, arrived: float, deadline: float, cancelled: Callable[[], bool], caller: str
    ) -> list[Buffer]:
        try:
            reply = [_FINAL, *self._inference.answer(message, self._context, "oip_stream", arrived, deadline)]
        except Error as error:
            failure = pb.ModelStreamInferResponse(error_message=status.to_proto(error).message)
            with suppress(Error):
                failure.infer_response.id = _read(message)[0].id
            return [failure.SerializeToString()]
        return [prefix(_STREAMED, sum(map(len, reply))), *reply]


class _Operands:
    """One request's tensors, as the engine takes them."""

    def __init__(self, regions: Regions, context: grpc.ServicerContext) -> None:
        self._regions = regions
        self._context = context

    def inputs(
        self, request: pb.ModelInferRequest, raw: Sequence[memoryview]
    ) -> dict[str, Array | RegionSlice]:
        inline = [tensor for tensor in request.inputs if _REGION not in tensor.parameters]
        if raw and len(raw) != len(inline):
            raise InvalidArgumentError(
                f"expected raw_input_contents for the {len(inline)} inline inputs, got {len(raw)}"
            )
        blocks = iter(raw)
        inputs: dict[str, Array | RegionSlice] = {}
        for tensor in request.inputs:
            shared = _REGION in tensor.parameters
            if tensor.name in inputs or ((shared or raw) and tensor.contents.ListFields()):
                raise InvalidArgumentError(f"input {tensor.name!r} is given twice")
            if shared:
                inputs[tensor.name] = self._region_slice(tensor.parameters, *tensors.layout_of(tensor))
            else:
                inputs[tensor.name] = (
                    tensors.from_raw(tensor, next(blocks)) if raw else tensors.from_contents(tensor)
                )
        return inputs

    def outputs(self, request: pb.ModelInferRequest, network: NetworkInfo) -> dict[str, RegionSlice | None]:
        outputs: dict[str, RegionSlice | None] = {}
        for tensor in request.outputs:
            if tensor.name in outputs:
                raise InvalidArgumentError(f"output {tensor.name!r} is asked for twice")
            if _number(tensor.parameters, _CLASSES) and _REGION in tensor.parameters:
                raise InvalidArgumentError(f"output {tensor.name!r}: classes are text, so take them inline")
            outputs[tensor.name] = None
            if _REGION in tensor.parameters:
                for info in network.outputs:  # the engine reports a name that is not among them
                    if info.name == tensor.name:
                        outputs[tensor.name] = self._region_slice(tensor.parameters, info.dtype, None)
        return outputs

    @cached_property
    def _owned(self) -> Mapping[str, Registered]:
        return self._regions.of(self._context)

    def _region_slice(self, parameters: Parameters, dtype: DType, shape: Shape | None) -> RegionSlice:
        offset, size = (_number(parameters, f"shared_memory_{key}") for key in ("offset", "byte_size"))
        return find(self._owned, parameters[_REGION].string_param).region_slice(offset, size, dtype, shape)


def _read(message: Buffer) -> tuple[pb.ModelInferRequest, list[memoryview]]:
    head, blocks = split(message, _RAW_INPUTS, MAX_FIELDS)
    return parse(pb.ModelInferRequest, head), [memoryview(message)[block] for block in blocks]


def _classified(
    request: pb.ModelInferRequest, network: NetworkInfo, results: dict[str, Array]
) -> dict[str, Array]:
    for tensor in request.outputs:
        if count := _number(tensor.parameters, _CLASSES):
            info = next(info for info in network.outputs if info.name == tensor.name)
            results[tensor.name] = tensors.top_classes(info, results[tensor.name], count)
    return results


def _write(request: pb.ModelInferRequest, version: str, results: Mapping[str, Array]) -> list[Buffer]:
    response = pb.ModelInferResponse(model_name=request.model_name, model_version=version, id=request.id)
    wanted: dict[str, Parameters] = {tensor.name: tensor.parameters for tensor in request.outputs}
    pieces: list[Buffer] = []
    for name in wanted or results:
        array, shared = results[name], _REGION in wanted.get(name, ())
        response.outputs.add(
            name=name,
            datatype=tensors.datatype_of(name, array.dtype),
            shape=array.shape,
            parameters=wanted[name] if shared else None,
        )
        data = b"" if shared else tensors.to_raw(array)
        pieces += prefix(_RAW_OUTPUTS, len(data)), data
    check_total(sum(map(len, pieces)))
    return [response.SerializeToString(), *pieces]


def _number(parameters: Parameters, key: str) -> int:
    """0 if it is absent."""
    if key not in parameters:
        return 0
    parameter = parameters[key]
    if (kind := parameter.WhichOneof("parameter_choice")) not in ("int64_param", "uint64_param"):
        raise InvalidArgumentError(f"parameter {key!r}: expected an int64_param, got {kind}")
    return parameter.int64_param or parameter.uint64_param
