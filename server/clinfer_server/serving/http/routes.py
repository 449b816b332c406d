"""Which handler a method and a path lead to."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Generic, TypeVar
from urllib.parse import unquote

from clinfer.errors import NotFoundError
from clinfer_server.serving.http.replies import MethodError

T = TypeVar("T")

_KEPT_PATHS = 1024


class Routes(Generic[T]):
    """Callers repeat their paths, so each is matched once. aiohttp's router would do it every time."""

    def __init__(self, routes: Iterable[tuple[str, str, T]]) -> None:
        """Each is a method, a path in which `{name}` is one segment, and the handler. The first wins."""
        self._routes = [
            (method, re.compile(re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", path)), handler)
            for method, path, handler in routes
        ]
        self.find = lru_cache(_KEPT_PATHS)(self._find)

    def _find(self, method: str, path: str) -> tuple[T, Mapping[str, str]]:
        """The handler and the segments. `path` is as it was sent, with its escapes."""
        other = None
        for taken, pattern, handler in self._routes:
            if match := pattern.fullmatch(path):
                if taken == ("GET" if method == "HEAD" else method):
                    return handler, {name: _decoded(text) for name, text in match.groupdict().items()}
                other = taken
        if other:
            raise MethodError(f"{path} takes {other}, got {method}")
        raise NotFoundError(f"this server has nothing at {path!r}")


def _decoded(segment: str) -> str:
    return unquote(segment.encode(errors="surrogateescape"))
