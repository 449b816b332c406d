"""A gRPC server interceptor: authentication, admission control and error mapping around each method."""

import inspect
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from clinfer.errors import InvalidArgumentError, UnauthenticatedError
from clinfer.wire.fields import parse
from clinfer_server.serving.admission import AdmissionControl, Permit
from clinfer_server.serving.auth import Tokens
from clinfer_server.serving.failures import abort


class Interceptor:
    """Registers services whose calls need the same tokens and share one limit."""

    def __init__(
        self, server: grpc.Server, tokens: Tokens, admission: AdmissionControl, *, public: bool = False
    ) -> None:
        """If `public`, a caller with no token is answered too, as though its request were empty.

        Reading it would let anyone make the server hold a message of the largest size.
        """
        self._server = server
        self._tokens = tokens
        self._admission = admission
        self._public = public

    def add(self, service: ServiceDescriptor, servicer: object, raw: Collection[str] = ()) -> None:
        """A method takes the request (or an iterator of them) and the context, and may raise anything.

        One that streams its replies yields them, or else takes a function that sends one from any thread;
        sending None ends the call. Methods named in `raw` take and give bytes.
        """
        handlers = {
            method.name: self._handler(method, getattr(servicer, method.name), method.name in raw)
            for method in service.methods
            if hasattr(servicer, method.name)
        }
        generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
        self._server.add_generic_rpc_handlers([generic])
        self._server.add_registered_method_handlers(service.full_name, handlers)

    def _handler(self, method: MethodDescriptor, behaviour: Callable[..., Any], raw: bool) -> Any:
        """To gRPC every method takes a stream. Otherwise it would wait for the request before we can act."""
        name, takes_many = method.name, method.client_streaming
        read = bytes if raw else partial(parse, GetMessageClass(method.input_type))
        if inspect.isgeneratorfunction(behaviour):
            behaviour = partial(_send_all, behaviour)

        def intercepted(messages: Iterator[bytes], context: grpc.ServicerContext, *send: object) -> Any:
            try:
                if not self._is_known(name, context):
                    messages = iter([b""])
                permit = self._admit(context)
                if takes_many:
                    return behaviour(map(read, map(permit.touch, messages)), context, *send)
                if (message := next(messages, None)) is None:
                    raise InvalidArgumentError(f"{name} takes one request, got none")
                return behaviour(read(message), context, *send)
            except Exception as exception:
                abort(context, exception)

        write = None if raw else GetMessageClass(method.output_type).SerializeToString
        if not method.server_streaming:
            return grpc.stream_unary_rpc_method_handler(intercepted, response_serializer=write)
        # grpcio's switch for the sending function, which its own health service uses too.
        intercepted.experimental_non_blocking = True  # type: ignore[attr-defined]
        return grpc.stream_stream_rpc_method_handler(intercepted, response_serializer=write)

    def _is_known(self, method: str, context: grpc.ServicerContext) -> bool:
        try:
            self._tokens.check(method, context)
        except UnauthenticatedError:
            if not self._public:
                raise
            return False
        return True

    def _admit(self, context: grpc.ServicerContext) -> Permit:
        """A call keeps its permit until its caller has taken the last reply."""
        connection = context.peer()
        permit = Permit(connection.rpartition(":")[0], connection, context.cancel)
        self._admission.acquire(permit)
        if not context.add_callback(partial(self._admission.release, permit)):
            self._admission.release(permit)
        return permit


def _send_all(
    replies: Callable[..., Iterator[Any]],
    request: object,
    context: grpc.ServicerContext,
    send: Callable[[Any], None],
) -> None:
    for reply in replies(request, context):
        send(reply)
    send(None)
