"""The kinds of ordinary request that a graph gets, and guesses at shapes for each that fit one another."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from clinfer.descriptions import Shape
from clinfer.shapes import guess_shape
from clinfer.tensor_info import TensorInfo
from clinfer_server.graph import Graph
from clinfer_server.graph.caches import find_caches
from clinfer_server.runtime.loading.branches import branch_values
from clinfer_server.runtime.loading.dummy_inputs import LIKELY_SIZES

_LARGEST_GUESS = 1 << 24
"""In elements."""
_MOST_KINDS = 6


class Kind(NamedTuple):
    """Requests of different kinds need different kernels."""

    is_step: bool = False
    """Whether it adds a token to a decoder's caches. Any other request starts with empty ones."""
    values: Mapping[str, object] = {}
    """For an input that picks a branch."""


_FIRST = Kind()


def request_kinds(graph: Graph) -> list[Kind]:
    """A first request and, for a decoder, a step; then those again in each other branch."""
    caches = find_caches(graph)
    phases = (False, True) if caches.by_input else (False,)
    others = ({name: value} for name, value in branch_values(graph) if name not in caches.switches)
    return [Kind(is_step, values) for values in ({}, *others) for is_step in phases][:_MOST_KINDS]


def guess_shapes(graph: Graph, kind: Kind = _FIRST) -> Iterator[dict[str, Shape]]:
    """Shapes for the inputs, the likeliest first. A graph with no open size has just one."""
    tried = []
    for size in LIKELY_SIZES:
        for last_only in (False, True):
            guess = _guess(graph, kind, size, last_only)
            modest = is_modest(shape for name, shape in guess.items() if not graph.tensors[name].is_fixed)
            if (modest or size == 1) and guess not in tried:
                tried.append(guess)
                yield guess


def is_modest(shapes: Iterable[Shape]) -> bool:
    return all(math.prod(shape) <= _LARGEST_GUESS for shape in shapes)


def _guess(graph: Graph, kind: Kind, length: int, last_only: bool) -> dict[str, Shape]:
    """In a decoder, cache and tokens add up to `length`, so that a mask fits whatever its size is called."""
    caches, shapes = find_caches(graph), {}
    tokens = 1 if kind.is_step else length
    has_batch = any(not isinstance((graph.tensors[name].shape or [1])[0], int) for name in graph.inputs)
    named: dict[str, int] = {}
    # Sizes of one name are equal, and the first input that has the name decides.
    for name in sorted(graph.inputs, key=lambda x: (x not in caches.tokens, x not in caches.by_input)):
        info = graph.tensors[name]
        shape = list(guess_shape(info, tokens if name in caches.tokens else length, last_only))
        if has_batch and _is_stacked(info):
            shape[1] = 1
        if (cache := caches.by_input.get(name)) and not cache.output:
            shape[cache.axis] = length
        elif cache:
            grown = graph.tensors[cache.output].shape or ()
            if len(grown) == len(shape):
                shape = [new if isinstance(new, int) else old for old, new in zip(shape, grown, strict=True)]
            shape[cache.axis] = length if cache.is_sliding else length - tokens
        for axis, size in enumerate(info.shape or ()):
            if size is not None:
                shape[axis] = named.setdefault(size, shape[axis]) if isinstance(size, str) else size
        shapes[name] = tuple(shape)
    return {name: shapes[name] for name in graph.inputs}


def _is_stacked(info: TensorInfo) -> bool:
    """Whether it looks like a recurrent state, [layers, batch, ..., size], with the batch second."""
    first, *others = info.shape or [None]
    return isinstance(first, int) and len(others) > 1 and isinstance(others[-1], int) and others[0] is None
