"""Errors as gRPC statuses, and back."""

import grpc

from clinfer import errors
from clinfer.v1 import runtime_pb2 as pb

KIND_KEY = "clinfer-error"
"""The trailing metadata that names the error's class."""

MAX_MESSAGE_LENGTH = 2000
"""gRPC sends the message as metadata, which peers limit to a few kilobytes."""

_CODES: dict[type[errors.Error], grpc.StatusCode] = {
    errors.ExternalWeightsError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.InvalidModelError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.InvalidArgumentError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnsupportedError: grpc.StatusCode.UNIMPLEMENTED,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.ResourceExhaustedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.DeadlineExceededError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.CancelledError: grpc.StatusCode.CANCELLED,
    errors.PermissionDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.DeviceError: grpc.StatusCode.INTERNAL,
    errors.InternalError: grpc.StatusCode.INTERNAL,
    errors.Error: grpc.StatusCode.UNKNOWN,
}
_BY_KIND = {kind.__name__: kind for kind in _CODES}
_BY_CODE = {
    code.value[0]: kind for kind, code in _CODES.items()
}  # of two with one code, the later is broader


def code_of(error: errors.Error) -> grpc.StatusCode:
    return _CODES[_kind_of(error)]


def to_proto(error: errors.Error) -> pb.Error:
    text = str(error).encode(errors="backslashreplace")
    if len(text) > MAX_MESSAGE_LENGTH:  # the cause is at the start, and what to do is at the end
        text = text[: MAX_MESSAGE_LENGTH // 2] + b" ... " + text[-MAX_MESSAGE_LENGTH // 2 :]
    return pb.Error(
        code=code_of(error).value[0], message=text.decode(errors="ignore"), kind=_kind_of(error).__name__
    )


def from_proto(error: pb.Error) -> errors.Error:
    """A later server may name a kind that this client lacks, and then its code decides."""
    return (_BY_KIND.get(error.kind) or _BY_CODE.get(error.code, errors.Error))(error.message)


def from_rpc_error(error: grpc.RpcError, address: str) -> errors.Error:
    code = error.code().value[0]
    for key, kind in error.trailing_metadata() or ():  # type: ignore[misc]
        if key == KIND_KEY:  # type: ignore[has-type]
            return from_proto(pb.Error(code=code, kind=kind, message=error.details() or ""))  # type: ignore[has-type]
    if error.code() is grpc.StatusCode.UNAVAILABLE:
        return errors.UnavailableError(
            f"no server answers at {address}; is `clinfer serve` running there? ({error.details()})"
        )
    return _BY_CODE.get(code, errors.Error)(f"{address}: {error.details()}")


def _kind_of(error: errors.Error) -> type[errors.Error]:
    return next(kind for kind in _CODES if isinstance(error, kind))
