"""The application on the HTTP port: its routes, and what comes before and after each."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from aiohttp import web
from aiohttp.typedefs import Handler

from clinfer.errors import InvalidArgumentError, NotFoundError, UnauthenticatedError, UnavailableError
from clinfer.wire.fields import MAX_MESSAGE_BYTES, Buffer
from clinfer_server.serving.auth import HTTP_REFUSAL, Tokens
from clinfer_server.serving.failures import public
from clinfer_server.serving.grpc.interceptor import CallAdmission, ServeControl
from clinfer_server.serving.grpc.workloads import ReadUnary, UnaryWorkload, Workloads
from clinfer_server.serving.http import control
from clinfer_server.serving.http.browsers import BrowserPolicy
from clinfer_server.serving.http.call import HttpCall, TooLargeError
from clinfer_server.serving.http.infer import Inference, RawInference
from clinfer_server.serving.http.replies import ContentTypeError, MethodError, Reply, failure
from clinfer_server.serving.http.requests import MAX_JSON_BYTES
from clinfer_server.serving.http.text import Embeddings, Rerank

_Serve: TypeAlias = Callable[[HttpCall], Awaitable[Reply]]

_JSON_LENGTH = "Inference-Header-Content-Length"
_MAX_CONTROL_BYTES = 1 << 20
_WRITE_BYTES = 1 << 20
"""A longer reply is written in pieces, so that TLS does not hold up the other connections."""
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

    def application(self) -> web.Application:
        application = web.Application()

        def add(method: str, path: str, serve: _Serve) -> None:
            application.router.add_route(method, path, self._handler(serve))

        for model in control.MODEL_PATHS:
            add("POST", f"{model}/infer", self._infer)
        add("POST", "/v1/embeddings", partial(self._text, Embeddings.read))
        add("POST", "/v1/rerank", partial(self._text, Rerank.read))
        for method, routes in (("GET", control.GET), ("HEAD", control.GET), ("POST", control.POST)):
            for path, each in routes.items():
                add(method, path, partial(self._control, each))
        add("*", "/{path:(?s:.*)}", partial(_no_route, application.router))
        return application

    def _handler(self, serve: _Serve) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            call, headers = HttpCall(request), {"Content-Type": "application/json"}
            call.connection.begin_request()
            try:
                try:
                    reply = Reply([], 204) if self._screen(call, headers) else await serve(call)
                except Exception as exception:
                    reply = failure(public(exception), request.path)
                return await _write(call, reply, headers)
            finally:
                call.is_writing = False
                call.mark_ended()
                call.connection.end_request()

        return handle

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
        if request.method == "POST" and request.content_type not in _CONTENT_TYPES:
            raise ContentTypeError(f"expected the Content-Type application/json, got {request.content_type}")
        if call.connection.is_draining:
            raise UnavailableError("the server is stopping")
        return False

    def _admit(self, call: HttpCall, *, is_public: bool = False) -> None:
        if not is_public:
            credentials = [("authorization", call.request.headers.get("Authorization", ""))]
            try:
                self._tokens.check(call.method.rpartition("/")[2], credentials)
            except UnauthenticatedError:
                raise UnauthenticatedError(HTTP_REFUSAL) from None
        self._admission.admit(call)

    async def _infer(self, call: HttpCall) -> Reply:
        self._admit(call)
        path, json_bytes = call.request.match_info, _json_bytes(call.request)
        model = path["name"], path.get("version", "")
        if json_bytes == 0:
            inference: Inference = RawInference(*model, await self._metadata(call))
        else:
            inference = Inference(*model, json_bytes)
        limit = MAX_JSON_BYTES if json_bytes is None else MAX_MESSAGE_BYTES
        advice = "; send binary tensors" if json_bytes is None else "; use shared memory"
        pieces = await self._run(call, inference.read, limit, advice, json_bytes or 0)
        return Reply(pieces, 200, inference.json_bytes)

    async def _metadata(self, call: HttpCall) -> Any:
        inner = HttpCall(call.request)
        inner.method = control.METADATA.grpc_path
        try:
            return await self._ask(inner, control.METADATA, b"")
        finally:
            inner.mark_ended()

    async def _text(self, read: ReadUnary, call: HttpCall) -> Reply:
        self._admit(call)
        return Reply(await self._run(call, read, MAX_JSON_BYTES, "; send fewer texts at once"))

    async def _run(
        self, call: HttpCall, read: ReadUnary, limit: int, advice: str, aligned_at: int = 0
    ) -> Sequence[Buffer]:
        serve = partial(UnaryWorkload, self._workloads, read, "http")
        return await call.exchange(
            await call.read_body(limit, self._workloads.held, advice, aligned_at), serve
        )

    async def _control(self, route: control.Control, call: HttpCall) -> Reply:
        call.method = route.grpc_path
        self._admit(call, is_public=route.is_public)
        has_body = call.request.method == "POST"
        body = await call.read_body(_MAX_CONTROL_BYTES, self._workloads.held) if has_body else b""
        return route.write(await self._ask(call, route, bytes(body)))

    async def _ask(self, call: HttpCall, route: control.Control, body: bytes) -> Any:
        """The reply of the route's gRPC method."""
        request = route.request(call.request.match_info, body)
        (reply,) = await call.exchange(request, lambda call: self._serve_control(call, not request))
        return route.parse(bytes(reply))


async def _no_route(router: web.UrlDispatcher, call: HttpCall) -> Reply:
    request = call.request
    other = "GET" if request.method == "POST" else "POST"
    if (await router.resolve(request.clone(method=other))).route.method == other:
        raise MethodError(f"{request.path} takes {other}, got {request.method}")
    raise NotFoundError(f"this server has nothing at {request.path!r}")


def _json_bytes(request: web.Request) -> int | None:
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
    if is_long := (size := sum(map(len, reply.pieces))) > _WRITE_BYTES and call.request.method != "HEAD":
        response = web.StreamResponse(status=reply.status, headers=headers)
        response.content_length = size
    else:
        response = web.Response(body=b"".join(reply.pieces), status=reply.status, headers=headers)
    if call.connection.is_draining:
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
