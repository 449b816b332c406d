"""What the HTTP port serves: its routes, and what comes before and after each."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from aiohttp import web

from clinfer.errors import InvalidArgumentError, UnauthenticatedError, UnavailableError
from clinfer.wire.fields import MAX_MESSAGE_BYTES
from clinfer_server.serving.auth import HTTP_REFUSAL, Tokens
from clinfer_server.serving.failures import public
from clinfer_server.serving.grpc.interceptor import CallAdmission, ServeControl
from clinfer_server.serving.grpc.workloads import ReadUnary, UnaryWorkload, Workloads
from clinfer_server.serving.http import control
from clinfer_server.serving.http.browsers import BrowserPolicy
from clinfer_server.serving.http.call import HttpCall, TooLargeError
from clinfer_server.serving.http.infer import Inference, RawInference
from clinfer_server.serving.http.replies import ContentTypeError, Reply, failure
from clinfer_server.serving.http.requests import MAX_JSON_BYTES
from clinfer_server.serving.http.routes import Routes
from clinfer_server.serving.http.text import Embeddings, Rerank

_Segments: TypeAlias = Mapping[str, str]
_Serve: TypeAlias = Callable[[HttpCall, _Segments], Awaitable[Reply]]

_JSON_LENGTH = "Inference-Header-Content-Length"
_MAX_CONTROL_BYTES = 1 << 20
_JOINED_BYTES = 64 << 10
"""A longer reply is streamed: that spares a copy, which its connection would keep while idle."""
_WRITE_BYTES = 1 << 20
"""At a time, so that TLS does not hold up the other connections."""
_CONTENT_TYPES = (
    "application/json",
    "application/octet-stream",
    "image/jpeg",
    "image/png",
    "application/x-www-form-urlencoded",
)
"""The last is what libcurl calls any body, in perf_analyzer too. No HTML form can write JSON in it."""


class Api:
    def __init__(
        self, tokens: Tokens, browsers: BrowserPolicy, workloads: Workloads, serve_control: ServeControl
    ) -> None:
        self._tokens, self._browsers = tokens, browsers
        self._workloads, self._serve_control = workloads, serve_control
        self._admission = CallAdmission()
        self._routes = Routes[_Serve](
            [
                *(("POST", f"{model}/infer", self._infer) for model in control.MODEL_PATHS),
                ("POST", "/v1/embeddings", partial(self._text, Embeddings.read)),
                ("POST", "/v1/rerank", partial(self._text, Rerank.read)),
                *(("GET", path, partial(self._control, each)) for path, each in control.GET.items()),
                *(("POST", path, partial(self._control, each)) for path, each in control.POST.items()),
            ]
        )

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        call, headers = HttpCall(request), {"Content-Type": "application/json"}
        call.connection.begin_request()
        try:
            try:
                if self._screen(call, headers):
                    reply = Reply([], 204)
                else:
                    serve, segments = self._routes.find(request.method, request.rel_url.raw_path)
                    reply = await serve(call, segments)
            except Exception as exception:
                reply = failure(public(exception), request.path)
            return await _write(call, reply, headers)
        finally:
            call.is_writing = False
            call.mark_ended()
            call.connection.end_request()

    def _screen(self, call: HttpCall, reply_headers: dict[str, str]) -> bool:
        """Refuse what a web page may not ask. True for the preflight of one that may."""
        request = call.request
        self._browsers.check_host(request.headers)
        if origin := self._browsers.check_origin(request.headers):
            reply_headers |= {
                "Access-Control-Allow-Origin": origin,
                "Access-Control-Expose-Headers": _JSON_LENGTH,
                "Vary": "Origin",
            }
            if request.method == "OPTIONS":
                asked = request.headers.get("Access-Control-Request-Headers", "")
                reply_headers |= {"Access-Control-Allow-Headers": asked, "Access-Control-Max-Age": "600"}
                return True
        if (
            request.method == "POST"
            and "Content-Type" in request.headers
            and request.content_type not in _CONTENT_TYPES
        ):
            raise ContentTypeError(f"expected the Content-Type application/json, got {request.content_type}")
        if call.connection.is_draining:
            raise UnavailableError("the server is stopping")
        return False

    def _authenticate(self, call: HttpCall, method: str = "") -> None:
        try:
            self._tokens.check(method, [("authorization", call.request.headers.get("Authorization", ""))])
        except UnauthenticatedError:
            raise UnauthenticatedError(HTTP_REFUSAL) from None

    async def _infer(self, call: HttpCall, segments: _Segments) -> Reply:
        self._authenticate(call)
        model, json_bytes = (segments["name"], segments.get("version", "")), _json_bytes(call.request)
        if json_bytes == 0:
            metadata = await self._ask(HttpCall(call.request), control.METADATA, segments, b"")
            inference: Inference = RawInference(*model, metadata)
        else:
            inference = Inference(*model, json_bytes)
        if json_bytes is None:
            await call.read_body(MAX_JSON_BYTES, self._workloads.held, "; send binary tensors")
        else:
            await call.read_body(MAX_MESSAGE_BYTES, self._workloads.held, "; use shared memory", json_bytes)
        UnaryWorkload(self._workloads, inference.read, "http", call)
        return Reply(await call.reply(), 200, inference.json_bytes)

    async def _text(self, read: ReadUnary, call: HttpCall, _: _Segments) -> Reply:
        self._authenticate(call)
        await call.read_body(MAX_JSON_BYTES, self._workloads.held, "; send fewer texts at once")
        UnaryWorkload(self._workloads, read, "http", call)
        return Reply(await call.reply())

    async def _control(self, route: control.Control, call: HttpCall, segments: _Segments) -> Reply:
        if not route.is_public:
            self._authenticate(call, route.method.name)
        if call.request.method == "POST":
            await call.read_body(_MAX_CONTROL_BYTES, self._workloads.held)
        return route.write(await self._ask(HttpCall(call.request), route, segments, bytes(call.message)))

    async def _ask(self, call: HttpCall, route: control.Control, segments: _Segments, body: bytes) -> Any:
        """The reply of the route's gRPC method. It takes a thread, so it has a limit of its own."""
        call.method, call.message = route.grpc_path, route.request(segments, body)
        try:
            self._admission.admit(call)
            self._serve_control(call, not call.message)
            return route.parse(b"".join(await call.reply()))
        finally:
            call.mark_ended()


def _json_bytes(request: web.BaseRequest) -> int | None:
    if (text := request.headers.get(_JSON_LENGTH)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise InvalidArgumentError(f"{_JSON_LENGTH} must be a count of bytes, got {text[:100]!r}")
    if int(text) > MAX_JSON_BYTES:
        raise TooLargeError(f"a request's JSON may have {MAX_JSON_BYTES:,} bytes, got {text}")
    return int(text)


async def _write(call: HttpCall, reply: Reply, headers: dict[str, str]) -> web.StreamResponse:
    """Here, and not after the handler, so that the call counts against the limits until its caller reads."""
    if reply.json_bytes is not None:
        headers |= {"Content-Type": "application/octet-stream", _JSON_LENGTH: str(reply.json_bytes)}
    if reply.status == web.HTTPUnauthorized.status_code:
        headers["WWW-Authenticate"] = "Bearer"
    response: web.StreamResponse
    size = sum(map(len, reply.pieces))
    if is_long := size > _JOINED_BYTES and call.request.method != "HEAD":
        response = web.StreamResponse(status=reply.status, headers=headers)
        response.content_length = size
    else:
        response = web.Response(body=b"".join(reply.pieces), status=reply.status, headers=headers)
    if call.connection.is_draining or not call.request.content.is_eof():  # its caller may never send the rest
        response.force_close()
    call.is_writing = True
    with suppress(ConnectionError):  # the caller has gone
        await response.prepare(call.request)
        for piece in reply.pieces if is_long else ():
            for start in range(0, len(piece), _WRITE_BYTES):
                await response.write(memoryview(piece)[start : start + _WRITE_BYTES])
                call.touch()
        await response.write_eof()
    return response
