"""Puts a servicer's methods on a gRPC server."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from clinfer.wire.fields import parse
from clinfer_server.serving.failures import abort


def add_service(
    server: grpc.Server, service: ServiceDescriptor, servicer: object, raw: Collection[str] = ()
) -> None:
    """A method takes the request (or an iterator of them) and the context, and may raise anything.

    One that streams its replies also takes a function that sends one, from any thread; sending None ends
    the call. Methods named in `raw` take and give bytes.
    """
    handlers = {
        method.name: _handler(method, getattr(servicer, method.name), method.name in raw)
        for method in service.methods
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
    server.add_registered_method_handlers(service.full_name, handlers)


def _handler(method: MethodDescriptor, behaviour: Callable[..., Any], raw: bool) -> Any:
    read = partial(parse, GetMessageClass(method.input_type))

    def guarded(request: Any, context: grpc.ServicerContext, *send: Callable[[Any], None]) -> Any:
        try:
            if not raw:  # parsed here, so that a malformed message is the caller's fault
                request = map(read, request) if method.client_streaming else read(request)
            return behaviour(request, context, *send)
        except Exception as exception:
            abort(context, exception)

    # grpcio's switch for the sending function, which its own health service uses too.
    guarded.experimental_non_blocking = method.server_streaming  # type: ignore[attr-defined]
    kind = "_".join(
        "stream" if many else "unary" for many in (method.client_streaming, method.server_streaming)
    )
    write = None if raw else GetMessageClass(method.output_type).SerializeToString
    return getattr(grpc, f"{kind}_rpc_method_handler")(guarded, response_serializer=write)
