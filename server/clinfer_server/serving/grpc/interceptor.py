"""What comes before every gRPC method: authentication, admission control and routing."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from clinfer.errors import UnauthenticatedError
from clinfer_server.serving.admission import AdmissionControl, Permit
from clinfer_server.serving.auth import Tokens
from clinfer_server.serving.failures import public
from clinfer_server.serving.grpc.call import ServerCall
from clinfer_server.serving.settings import MAX_CALLS, MAX_HEALTH_CALLS

Serve: TypeAlias = Callable[[ServerCall], object]
ServeControl: TypeAlias = Callable[[ServerCall, bool], object]
"""The flag says that the request is to count as empty, and not be read."""

_HEALTH = "/grpc.health.v1.Health/"


class CallAdmission:
    """Health needs no token, so its calls are counted apart."""

    def __init__(self) -> None:
        self._calls = AdmissionControl(MAX_CALLS, "calls in progress")
        self._health = AdmissionControl(MAX_HEALTH_CALLS, "health calls")

    def admit(self, call: ServerCall) -> None:
        """A call keeps its permit until its caller has taken the last reply."""
        admission = self._health if call.method.startswith(_HEALTH) else self._calls
        call.permit = permit = Permit(call.peer.rpartition(":")[0], call.peer, call.cancel)
        admission.acquire(permit)
        call.on_end(partial(admission.release, permit))


class Interceptor:
    def __init__(self, tokens: Tokens, methods: Mapping[str, Serve], serve_control: ServeControl) -> None:
        """Calls of any but those `methods` go to `serve_control`."""
        self._tokens = tokens
        self._methods = methods
        self._serve_control = serve_control
        self._admission = CallAdmission()

    def __call__(self, call: ServerCall) -> None:
        try:
            is_anonymous = self._is_anonymous(call)
            self._admission.admit(call)
        except Exception as exception:
            call.finish(public(exception))
            return
        if serve := self._methods.get(call.method):
            serve(call)
        else:
            self._serve_control(call, is_anonymous)

    def _is_anonymous(self, call: ServerCall) -> bool:
        """Only health answers such a caller. Reading its request would let anyone send 2 GiB."""
        try:
            self._tokens.check(call.method.rpartition("/")[2], call.metadata)
        except UnauthenticatedError:
            if not call.method.startswith(_HEALTH):
                raise
            return True
        return False
