"""Control methods: all that run no workload. They are rare, so each call has a thread, which may wait."""

import inspect
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from queue import SimpleQueue
from typing import Any

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from clinfer.errors import CancelledError, Error, UnsupportedError
from clinfer.wire.fields import parse
from clinfer_server.serving.failures import public
from clinfer_server.serving.grpc.call import ServerCall, no_request


class ControlMethods:
    def __init__(self, threads: Executor) -> None:
        self._threads = threads
        self._methods: dict[str, tuple[MethodDescriptor, Callable[..., Any]]] = {}

    def add(self, service: ServiceDescriptor, servicer: object) -> None:
        """A method takes the request (or an iterator of them) and the call, and may raise anything.

        One that streams its replies yields them. Or else it takes a function that sends one from any thread,
        and returns the last.
        """
        for method in service.methods:
            if behaviour := getattr(servicer, method.name, None):
                self._methods[f"/{service.full_name}/{method.name}"] = method, behaviour

    def serve(self, call: ServerCall, is_request_empty: bool) -> None:
        """It does not wait. A call that takes one request gets its thread when that has come."""
        if call.method not in self._methods:
            call.finish(UnsupportedError(f"this server has no method {call.method[:200]!r}"))
            return
        method, behaviour = self._methods[call.method]

        def start(message: bytes | None) -> None:
            self._threads.submit(_BlockingCall(call).run, method, behaviour, message)

        if method.client_streaming or is_request_empty:
            start(b"")
        else:
            call.receive(start)


class _BlockingCall:
    def __init__(self, call: ServerCall) -> None:
        self._call = call
        self._completions: SimpleQueue[bytes | None] = SimpleQueue()
        self._sending = threading.Lock()
        self._is_finished = False
        call.on_end(partial(self._completions.put, None))

    def run(self, method: MethodDescriptor, behaviour: Callable[..., Any], message: bytes | None) -> None:
        call, read = self._call, partial(parse, GetMessageClass(method.input_type))
        outcome: bytes | Error | None = None
        try:
            if message is None:
                raise no_request(call)
            request = map(read, self._messages()) if method.client_streaming else read(message)
            if inspect.isgeneratorfunction(behaviour):
                for reply in behaviour(request, call):
                    self._send(reply)
            else:
                send = [self._send] if method.server_streaming else []
                outcome = behaviour(request, call, *send).SerializeToString()
        except Exception as exception:
            self._finish(public(exception))
        else:
            self._finish(outcome)

    def _messages(self) -> Iterator[bytes]:
        while not self._call.has_ended():
            self._call.receive(self._completions.put)
            if (message := self._completions.get()) is None:
                break
            self._call.touch()
            yield message
        if self._call.has_ended():
            raise CancelledError("the caller ended the call")

    def _send(self, reply: Message) -> None:
        """A reply that comes too late is dropped."""
        with self._sending:
            if self._is_finished or self._call.has_ended():
                return
            self._call.send(reply.SerializeToString(), partial(self._completions.put, None))
        self._completions.get()

    def _finish(self, outcome: bytes | Error | None) -> None:
        with self._sending:
            self._is_finished = True
            self._call.finish(outcome)
