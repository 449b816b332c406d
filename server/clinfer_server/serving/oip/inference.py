"""The messages of ModelInfer and ModelStreamInfer. As in `clinfer.wire`, raw tensors stay out of protobuf."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from clinfer import strings
from clinfer.descriptions import Shape
from clinfer.errors import Error, InvalidArgumentError
from clinfer.retention import Retention, Step
from clinfer.tensor_info import Array, DType
from clinfer.wire import status
from clinfer.wire.fields import Buffer, parse, prefix, split
from clinfer.wire.workloads import MAX_FIELDS, check_total
from clinfer_server.serving.failures import public
from clinfer_server.serving.oip import inference_pb2 as pb
from clinfer_server.serving.oip import tensors
from clinfer_server.serving.workload import RegionPart, Result, Workload

Parameters = Mapping[str, pb.InferParameter]

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]

_REGION = "shared_memory_region"
_CLASSES = "classification"
_RAW_INPUTS = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUTS = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_STREAMED = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
_FINAL = pb.ModelInferResponse(
    parameters={"triton_final_response": pb.InferParameter(bool_param=True)}
).SerializeToString()
_KEPT_HEADS = 1024
_KEPT_HEAD_BYTES = 1024


def read_request(message: Buffer) -> tuple[Workload, "Head"]:
    head = _NO_HEAD
    try:
        rest, blocks = split(message, _RAW_INPUTS, MAX_FIELDS)
        head = _recent_head(rest) if len(rest) <= _KEPT_HEAD_BYTES else Head(rest)
        return head.workload([memoryview(message)[block] for block in blocks]), head
    except Exception as exception:
        return Workload(head.request.model_name, error=public(exception)), head


class Head:
    """All of a ModelInferRequest but its raw tensors. Callers repeat theirs, so what it says is kept."""

    def __init__(self, head: bytes) -> None:
        self.request = parse(pb.ModelInferRequest, head)

    @cached_property
    def overlaps(self) -> bool:
        """Not if it uses shared memory, which the next request may use too."""
        described: list[Any] = [*self.request.inputs, *self.request.outputs]
        return not any(_REGION in each.parameters for each in described)

    def reply(self, result: Result) -> list[Buffer]:
        """The result has the outputs that the request names, in their order, or else all of them."""
        request = self.request
        response = pb.ModelInferResponse(
            model_name=request.model_name, model_version=result.version, id=request.id
        )
        pieces: list[Buffer] = []
        for index, (name, output) in enumerate(result.outputs.items()):
            assert output.dtype is not None
            response.outputs.add(
                name=name,
                datatype=tensors.datatype_of(name, output.dtype),
                shape=output.shape,
                parameters=request.outputs[index].parameters if isinstance(output, RegionPart) else None,
            )
            data = b"" if isinstance(output, RegionPart) else tensors.to_raw(name, output)
            pieces += prefix(_RAW_OUTPUTS, len(data)), data
        check_total(sum(map(len, pieces)))
        return [response.SerializeToString(), *pieces]

    def streamed(self, outcome: Result | Error) -> list[Buffer]:
        """A failure is a reply too, and the stream goes on."""
        if isinstance(outcome, Error):
            failure = pb.ModelStreamInferResponse(error_message=status.to_proto(outcome).message)
            failure.infer_response.id = self.request.id
            return [failure.SerializeToString()]
        reply = [_FINAL, *self.reply(outcome)]
        return [prefix(_STREAMED, sum(map(len, reply))), *reply]

    def workload(self, raw: Sequence[memoryview]) -> Workload:
        without_inline, inline = self._without_inline, self._inline
        inputs = dict(without_inline.inputs)
        if not raw:
            inputs |= {tensor.name: tensors.from_contents(tensor) for tensor in self._inline_tensors()}
        elif len(raw) != len(inline):
            raise InvalidArgumentError(
                f"expected raw_input_contents for the {len(inline)} inline inputs, got {len(raw)}"
            )
        elif self._string_shapes:
            strings.check_encoded((shape, len(raw[index])) for index, shape in self._string_shapes.items())
        for (name, dtype, shape, has_contents), data in zip(inline, raw, strict=False):
            if has_contents:
                raise _given_twice(name)
            inputs[name] = tensors.from_raw(name, dtype, shape, data)
        return Workload(without_inline.network, inputs, *without_inline[2:])

    def _inline_tensors(self) -> list[tensors.Input]:
        return [tensor for tensor in self.request.inputs if _REGION not in tensor.parameters]

    @cached_property
    def _inline(self) -> list[tuple[str, DType, Shape, bool]]:
        return [
            (tensor.name, *tensors.layout_of(tensor), bool(tensor.contents.ListFields()))
            for tensor in self._inline_tensors()
        ]

    @cached_property
    def _string_shapes(self) -> dict[int, Shape]:
        """By position among the inline inputs."""
        return {index: shape for index, (_, dtype, shape, _) in enumerate(self._inline) if dtype.hasobject}

    @cached_property
    def _without_inline(self) -> Workload:
        request = self.request
        timeout = _number(request.parameters, "timeout") / 1e6 or math.inf
        outputs, classes = _outputs(request)
        name, version = request.model_name, request.model_version
        priority = _number(request.parameters, "priority")
        given = name, _shared(request), outputs, timeout, None, version, classes
        return Workload(*given, priority=priority, retention=_step(request.parameters))


_recent_head = lru_cache(_KEPT_HEADS)(Head)
_NO_HEAD = Head(b"")


def _shared(request: pb.ModelInferRequest) -> dict[str, Array | RegionPart]:
    """The inputs that are in shared memory."""
    names: set[str] = set()
    shared: dict[str, Array | RegionPart] = {}
    for tensor in request.inputs:
        is_shared = _REGION in tensor.parameters
        if tensor.name in names or (is_shared and tensor.contents.ListFields()):
            raise _given_twice(tensor.name)
        names.add(tensor.name)
        if is_shared:
            shared[tensor.name] = _region_part(tensor.parameters, *tensors.layout_of(tensor))
    return shared


def _outputs(request: pb.ModelInferRequest) -> tuple[dict[str, RegionPart | None], dict[str, int]]:
    outputs: dict[str, RegionPart | None] = {}
    classes: dict[str, int] = {}
    for tensor in request.outputs:
        if tensor.name in outputs:
            raise InvalidArgumentError(f"output {tensor.name!r} is asked for twice")
        is_shared = _REGION in tensor.parameters
        if count := _number(tensor.parameters, _CLASSES):
            if is_shared:
                raise InvalidArgumentError(f"output {tensor.name!r}: classes are text, so take them inline")
            classes[tensor.name] = count
        outputs[tensor.name] = _region_part(tensor.parameters) if is_shared else None
    return outputs, classes


def _step(parameters: Parameters) -> Retention | None:
    """An id of 0 or "" stands for no sequence."""
    given = parameters.get("sequence_id")
    is_text = given is not None and given.HasField("string_param")
    sequence = given.string_param if given and is_text else _number(parameters, "sequence_id")
    starts, ends = (_flag(parameters, f"sequence_{key}") for key in ("start", "end"))
    return Retention(step=Step(sequence, starts=starts, ends=ends)) if sequence else None


def _flag(parameters: Parameters, key: str) -> bool:
    if key in parameters and (kind := parameters[key].WhichOneof("parameter_choice")) != "bool_param":
        raise InvalidArgumentError(f"parameter {key!r}: expected a bool_param, got {kind}")
    return key in parameters and parameters[key].bool_param


def _region_part(
    parameters: Parameters, dtype: DType | None = None, shape: Shape | None = None
) -> RegionPart:
    offset, size = (_number(parameters, f"shared_memory_{key}") for key in ("offset", "byte_size"))
    return RegionPart(parameters[_REGION].string_param, offset, size, dtype, shape)


def _given_twice(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"input {name!r} is given twice")


def _number(parameters: Parameters, key: str) -> int:
    """0 if it is absent."""
    if key not in parameters:
        return 0
    parameter = parameters[key]
    if (kind := parameter.WhichOneof("parameter_choice")) not in ("int64_param", "uint64_param"):
        raise InvalidArgumentError(f"parameter {key!r}: expected an int64_param, got {kind}")
    return parameter.int64_param or parameter.uint64_param
