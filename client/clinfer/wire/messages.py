"""Descriptions as protobuf messages, and back."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import cast

import numpy as np

from clinfer.descriptions import NetworkInfo, NetworkOptions, Precision, Shape, Workload
from clinfer.errors import InvalidArgumentError
from clinfer.profile import Event, Profile
from clinfer.retention import Retention, Step
from clinfer.tensor_info import Array, Dimension, DType, Quantization, TensorInfo
from clinfer.v1 import runtime_pb2 as pb

_DTYPES = {
    code: np.dtype(object if code == pb.DATA_TYPE_STRING else name.removeprefix("DATA_TYPE_").lower())
    for name, code in pb.DataType.items()
    if code
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def dtype_to_proto(tensor: str, dtype: DType) -> pb.DataType.ValueType:
    if dtype not in _CODES:
        raise InvalidArgumentError(
            f"tensor {tensor!r} must hold numbers or booleans, or strings if it is declared so; got {dtype}"
        )
    return _CODES[dtype]


def dtype_from_proto(tensor: str, code: pb.DataType.ValueType) -> DType:
    if code not in _DTYPES:
        raise InvalidArgumentError(f"tensor {tensor!r} needs a dtype, one of {sorted(_DTYPES)}; got {code}")
    return _DTYPES[code]


def shapes_to_proto(shapes: Mapping[str, Shape]) -> pb.InputShapes:
    return pb.InputShapes(inputs={name: pb.Shape(sizes=shape) for name, shape in shapes.items()})


def shapes_from_proto(shapes: pb.InputShapes) -> dict[str, Shape]:
    return {name: tuple(shape.sizes) for name, shape in shapes.inputs.items()}


def options_to_proto(options: NetworkOptions) -> pb.NetworkOptions:
    return pb.NetworkOptions(
        backends=options.backends,
        hints=options.hints,
        precision=options.precision or "",
        disable_fusion=not options.fusion,
        disable_winograd=not options.winograd,
        shapes=map(shapes_to_proto, options.shapes),
        max_batch=options.max_batch,
        signature=options.signature or "",
        state=_state_to_proto(options),
        devices=options.devices,
    )


def options_from_proto(options: pb.NetworkOptions) -> NetworkOptions:
    state = options.state
    return NetworkOptions(
        backends=tuple(options.backends),
        hints=dict(options.hints),
        precision=cast(Precision, options.precision) or None,  # the runtime checks it
        fusion=not options.disable_fusion,
        winograd=not options.disable_winograd,
        shapes=[shapes_from_proto(shapes) for shapes in options.shapes],
        max_batch=options.max_batch if options.HasField("max_batch") else None,
        signature=options.signature or None,
        devices=tuple(options.devices),
        state=("auto" if state.auto else dict(state.pairs)) if options.HasField("state") else None,
        initial_state={tensor.name: array_from_proto(tensor) for tensor in state.initial},
        sequence_idle_seconds=state.idle_seconds if state.HasField("idle_seconds") else None,
    )


def _state_to_proto(options: NetworkOptions) -> pb.State | None:
    if options.state is None:
        return None
    return pb.State(
        pairs=None if isinstance(options.state, str) else options.state,
        auto=options.state == "auto",
        initial=[array_to_proto(name, array) for name, array in options.initial_state.items()],
        idle_seconds=options.sequence_idle_seconds,
    )


def array_to_proto(name: str, array: Array) -> pb.Tensor:
    """For a tensor of numbers outside a workload."""
    return pb.Tensor(
        name=name, dtype=dtype_to_proto(name, array.dtype), shape=array.shape, data=array.tobytes()
    )


def array_from_proto(tensor: pb.Tensor) -> Array:
    dtype = dtype_from_proto(tensor.name, tensor.dtype)
    try:
        return np.frombuffer(tensor.data, dtype).reshape(tuple(tensor.shape)).copy()
    except ValueError as error:
        raise InvalidArgumentError(f"tensor {tensor.name!r} does not fit its data: {error}") from None


def retention_to_proto(retention: Retention) -> pb.WorkloadRequest:
    keep, step, session, release = retention
    own = step and pb.Step(
        sequence=str(step.sequence), number=step.number, after=step.after, starts=step.starts, ends=step.ends
    )
    return pb.WorkloadRequest(keep=keep, step=own, session=session, release=release)


def retention_from_proto(request: pb.WorkloadRequest) -> Retention | None:
    step = None
    if request.HasField("step"):
        own = request.step
        step = Step(own.sequence, own.number, own.after, own.starts, own.ends)
    if not (step or request.keep or request.release):
        return None
    return Retention(tuple(request.keep), step, request.session, tuple(request.release))


def network_to_proto(info: NetworkInfo) -> pb.NetworkInfo:
    return pb.NetworkInfo(
        name=info.name,
        inputs=map(_tensor_to_proto, info.inputs),
        outputs=map(_tensor_to_proto, info.outputs),
        placement=map(_workload_to_proto, info.placement),
        fallbacks=info.fallbacks,
        weight_bytes=info.weight_bytes,
        arena_bytes=info.arena_bytes,
        batch_axes=info.batch_axes,
        unbatched_reason=info.unbatched_reason,
        length_axes=info.length_axes,
        unpadded_reason=info.unpadded_reason,
        metadata=info.metadata,
        signature=info.signature,
        signatures=info.signatures,
        bare_inputs=map(_tensor_to_proto, info.bare_inputs),
        bare_outputs=map(_tensor_to_proto, info.bare_outputs),
        state=None if info.state is None else pb.State(pairs=info.state),
        state_in_place=info.state_in_place,
        version=info.version,
        device=info.device,
        settings=info.settings,
    )


def network_from_proto(info: pb.NetworkInfo) -> NetworkInfo:
    return NetworkInfo(
        name=info.name,
        inputs=[_tensor_from_proto(tensor) for tensor in info.inputs],
        outputs=[_tensor_from_proto(tensor) for tensor in info.outputs],
        placement=[_workload_from_proto(workload) for workload in info.placement],
        fallbacks=dict(info.fallbacks),
        weight_bytes=info.weight_bytes,
        arena_bytes=info.arena_bytes,
        batch_axes=dict(info.batch_axes),
        unbatched_reason=info.unbatched_reason,
        length_axes=dict(info.length_axes),
        unpadded_reason=info.unpadded_reason,
        metadata=dict(sorted(info.metadata.items())),
        signature=info.signature,
        signatures=tuple(info.signatures),
        bare_inputs=tuple(map(_tensor_from_proto, info.bare_inputs)),
        bare_outputs=tuple(map(_tensor_from_proto, info.bare_outputs)),
        state=dict(sorted(info.state.pairs.items())) if info.HasField("state") else None,
        state_in_place=tuple(info.state_in_place),
        version=info.version,
        device=info.device,
        settings=dict(sorted(info.settings.items())),
    )


def profile_to_proto(profile: Profile) -> pb.Profile:
    events = (
        pb.Profile.Event(workload=_workload_to_proto(e), run=e.run, start=e.start, duration=e.duration)
        for e in profile.events
    )
    return pb.Profile(events=events, dropped=profile.dropped)


def profile_from_proto(profile: pb.Profile) -> Profile:
    events = [
        Event(**vars(_workload_from_proto(e.workload)), run=e.run, start=e.start, duration=e.duration)
        for e in profile.events
    ]
    return Profile(events, profile.dropped)


def _workload_to_proto(w: Workload) -> pb.Workload:
    return pb.Workload(
        name=w.name, backend=w.backend, nodes=w.nodes, method=w.method, flops=w.flops, bytes=w.bytes
    )


def _workload_from_proto(w: pb.Workload) -> Workload:
    return Workload(w.name, w.backend, tuple(w.nodes), w.method, w.flops, w.bytes)


def _tensor_to_proto(info: TensorInfo) -> pb.TensorInfo:
    return pb.TensorInfo(
        name=info.name,
        dtype=_CODES.get(info.dtype, pb.DATA_TYPE_UNSPECIFIED),
        shape=map(_dimension_to_proto, info.shape or ()),
        open_rank=info.shape is None,
        quantization=pb.TensorInfo.Quantization(**asdict(info.quantization)) if info.quantization else None,
        alias=info.alias or "",
        labels=[label for label in info.labels if isinstance(label, str)],
        integer_labels=[label for label in info.labels if isinstance(label, int)],
    )


def _dimension_to_proto(size: Dimension) -> pb.TensorInfo.Dimension:
    if size is None:
        return pb.TensorInfo.Dimension()
    return pb.TensorInfo.Dimension(name=size) if isinstance(size, str) else pb.TensorInfo.Dimension(size=size)


def _tensor_from_proto(info: pb.TensorInfo) -> TensorInfo:
    shape = tuple(d.size if d.HasField("size") else d.name or None for d in info.shape)
    q = info.quantization
    return TensorInfo(
        info.name,
        _DTYPES.get(info.dtype, np.dtype(object)),
        None if info.open_rank else shape,
        Quantization(tuple(q.scale), tuple(q.zero_point), q.axis if q.HasField("axis") else None)
        if info.HasField("quantization")
        else None,
        info.alias or None,
        tuple(info.labels) or tuple(info.integer_labels),
    )
