"""Control calls over a channel. The engine's end is a call like any other, and the front end does as it says.

So no method is written twice, and gRPC's flow control reaches the engine.
"""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

from clinfer.errors import Error
from clinfer_server.serving.failures import picklable, public
from clinfer_server.serving.front_end.arena import Arena, Packed
from clinfer_server.serving.front_end.channel import Channel
from clinfer_server.serving.grpc.call import ServerCall
from clinfer_server.serving.grpc.interceptor import CallAdmission, ServeControl


class Forwarder:
    """In the front end."""

    def __init__(self, channel: Channel, inputs: Arena) -> None:
        self._channel, self._inputs = channel, inputs
        self._numbers = itertools.count()
        self._calls: dict[int, ServerCall] = {}

    def forward(self, call: ServerCall, is_request_empty: bool) -> None:
        number = next(self._numbers)
        self._calls[number] = call
        self._channel.send("open", number, call.method, call.peer, is_request_empty)
        call.on_end(partial(self._on_end, number))

    def operate(self, number: int, operation: str, argument: bytes | Error | None = None) -> None:
        """Do what the engine did to its end of the call."""
        if not (call := self._calls.get(number)):
            return
        if operation == "receive":
            call.receive(partial(self._on_message, call, number))
        elif operation == "send":
            assert isinstance(argument, bytes)
            call.send(argument, partial(self._channel.send, "sent", number))
        else:
            getattr(call, operation)(argument)

    def _on_message(self, call: ServerCall, number: int, message: bytes | None) -> None:
        """Bytes go by the arena, so that a lack of memory for them fails only this call."""
        call.touch()
        try:
            array = None if message is None else np.frombuffer(message, np.uint8)
            self._channel.send("received", number, self._inputs.pack({"": array}, will_free=False))
        except Exception as exception:
            call.cancel(public(exception))

    def _on_end(self, number: int) -> None:
        del self._calls[number]
        self._channel.send("ended", number)


class ForwardedCalls:
    """In the engine: the control calls of one front end."""

    def __init__(
        self, channel: Channel, inputs: Arena, admission: CallAdmission, serve: ServeControl
    ) -> None:
        """`admission` is shared by all front ends, since each call may take one of the engine's threads."""
        self._channel, self._inputs, self._admission, self._serve = channel, inputs, admission, serve
        self._calls: dict[int, _ForwardedCall] = {}

    def open(self, number: int, method: str, peer: str, is_request_empty: bool) -> None:
        call = self._calls[number] = _ForwardedCall(
            method, peer, partial(self._channel.send, "operate", number)
        )
        try:
            self._admission.admit(call)
        except Error as error:
            call.finish(error)
        else:
            self._serve(call, is_request_empty)

    def received(self, number: int, packed: Packed) -> None:
        call = self._calls.get(number)
        try:
            array = self._inputs.unpack(packed)[""]  # even if the call has ended, or its pages would stay
            message = None if array is None else array.tobytes()
        except Exception as exception:
            if call:
                call.cancel(public(exception))
        else:
            if call:
                call.completions.pop("receive")(message)

    def sent(self, number: int) -> None:
        if call := self._calls.get(number):
            call.completions.pop("send")()

    def ended(self, number: int) -> None:
        call = self._calls.pop(number)
        call.mark_ended()
        call.completions.clear()

    def end_all(self) -> None:
        for number in list(self._calls):
            self.ended(number)


class _ForwardedCall(ServerCall):
    def __init__(self, method: str, peer: str, operate: Callable[..., None]) -> None:
        super().__init__(method, peer)
        self._operate = operate
        self.completions: dict[str, Callable[..., object]] = {}

    def receive(self, on_message: Callable[[bytes | None], object]) -> None:
        self.completions["receive"] = on_message
        self._operate("receive")

    def send(self, message: bytes, on_sent: Callable[[], object]) -> None:
        self.completions["send"] = on_sent
        self._operate("send", message)

    def finish(self, outcome: bytes | Error | None = None) -> None:
        self._operate("finish", picklable(outcome) if isinstance(outcome, Error) else outcome)

    def cancel(self, error: Error | None = None) -> None:
        self._operate("cancel", error and picklable(error))
        self.mark_ended()
