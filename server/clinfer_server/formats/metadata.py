"""What a model's file says beside its graph. It is passed on to clients, and changes no result."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from clinfer.descriptions import Direction
from clinfer.tensor_info import Array, Labels, TensorInfo
from clinfer_server.graph import Graph

log = logging.getLogger(__name__)

MAX_BYTES = 1 << 20
"""For a model's properties, and again for its labels. A description must fit gRPC's usual limit of 4 MiB."""

_FIELD_BYTES = 8
"""About what a message adds to each string."""

T = TypeVar("T", str, Labels)


class FileState(NamedTuple):
    """State that a file has by itself, as a TFLite file's variables are."""

    pairs: Mapping[str, str]
    """Input -> the output that feeds it."""
    initial: Mapping[str, Array]
    graph: Graph | None
    """The graph with those tensors, if the model's own lacks them: it also works with no state kept."""


@dataclass(frozen=True)
class Metadata:
    properties: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, Labels] = field(default_factory=dict)
    """By the name of an input or output."""
    aliases: Mapping[tuple[Direction, str], str] = field(default_factory=dict)
    signature: str = ""
    signatures: Sequence[str] = ()
    state: FileState | None = None

    def annotate(self, direction: Direction, info: TensorInfo) -> TensorInfo:
        return replace(
            info, alias=self.aliases.get((direction, info.name)), labels=self.labels.get(info.name, ())
        )


class Model(NamedTuple):
    graph: Graph
    metadata: Metadata


def within_limit(entries: Iterable[tuple[str, T]]) -> dict[str, T]:
    """The entries that fit in MAX_BYTES, the smallest first, so that a large one displaces no other."""
    given = dict(entries)
    sizes = {key: _size(key) + _size(value) for key, value in given.items()}
    room, left_out = MAX_BYTES, []
    for key in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[key]
        if room < 0:
            left_out.append(key)
            del given[key]
    if left_out:
        leave_out(
            left_out[-1], f"all of it may have {MAX_BYTES:,} bytes ({len(left_out)} entries do not fit)"
        )
    return given


def leave_out(key: str, reason: str) -> None:
    log.warning("the model's metadata is served without %r: %s", key[:200], reason)


def lines_of(text: str) -> list[str]:
    """Unlike `str.splitlines`, it leaves a form feed or a Unicode separator in its line."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return lines if lines[-1] else lines[:-1]


def _size(value: str | Labels) -> int:
    parts = value if isinstance(value, tuple) else (value,)
    return _FIELD_BYTES * len(parts) + len("".join(map(str, parts)).encode())
