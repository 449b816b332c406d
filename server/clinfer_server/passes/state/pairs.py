"""Pairs each input that holds state with the output that feeds it, and finds its first value."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array, TensorInfo, shape_text, type_text
from clinfer_server.graph import Graph
from clinfer_server.graph.caches import find_caches

_RECURRENT_NAMES = {"state": "stateN", "h": "hn", "c": "cn", "h0": "hn", "c0": "cn"}


def _usual_outputs(name: str) -> list[str]:
    """As Optimum, ONNX Runtime's converters, Silero and k2 name them."""
    presents = [name.replace("past_key_values", "present"), name.replace("past", "present")]
    return [*(each for each in presents if each != name), _RECURRENT_NAMES.get(name, ""), f"new_{name}"]


def named_pairs(graph: Graph, wanted: Mapping[str, str] | Literal["auto"] | None) -> dict[str, str]:
    """Input -> output, unchecked."""
    if not isinstance(wanted, str):
        return dict(wanted or {})
    found = ((name, each) for name in graph.inputs for each in reversed(_usual_outputs(name)))
    outputs = set(graph.outputs)
    return {name: output for name, output in found if output in outputs}


def check_pairs(graph: Graph, pairs: Mapping[str, str]) -> None:
    for name, output in pairs.items():
        for kind, given, known in (("input", name, graph.inputs), ("output", output, graph.outputs)):
            if given not in known:
                raise InvalidArgumentError(f"state names {kind} {given!r}; the model has {list(known)}")
        before, after = graph.tensors[name], graph.tensors[output]
        is_alike = before.shape is None or after.shape is None or may_be(before, after.shape)
        if before.dtype != after.dtype or not is_alike:
            raise InvalidArgumentError(f"output {_described(after)} cannot feed input {_described(before)}")


def may_be(info: TensorInfo, shape: Sequence[object]) -> bool:
    if info.shape is None:
        return True
    fixed = (
        a == b for a, b in zip(info.shape, shape, strict=False) if isinstance(a, int) and isinstance(b, int)
    )
    return len(info.shape) == len(shape) and all(fixed)


def _described(info: TensorInfo) -> str:
    return f"{info.name!r} ({type_text(info.dtype)} {shape_text(info.shape)})"


def growing_axis(graph: Graph, name: str, output: str) -> int | None:
    """The axis along which the output is the input and more."""
    if cache := find_caches(graph).by_input.get(name):
        return cache.axis
    node, shape = graph.producers.get(output), graph.tensors[name].shape
    is_joined = node is not None and node.op == "Concat" and name in node.inputs and len(node.inputs) > 1
    return node.attributes["axis"] % len(shape) if node and is_joined and shape else None


def first_value(graph: Graph, name: str, output: str, given: Array | None) -> Array:
    """What is given, or else zeros: none on an axis that grows, and one on the batch axis."""
    info = graph.tensors[name]
    if given is not None:
        if given.dtype != info.dtype or not may_be(info, given.shape):
            raise InvalidArgumentError(
                f"the initial state for {_described(info)} is {given.dtype} {list(given.shape)}"
            )
        return given
    if (declared := info.shape) is None:
        raise InvalidArgumentError(f"input {name!r} has no declared rank, so give it in initial_state")
    grows, after = growing_axis(graph, name, output), graph.tensors[output].shape or declared
    shape = [
        size if isinstance(size, int) else 0 if axis == grows else later if isinstance(later, int) else None
        for axis, (size, later) in enumerate(zip(declared, after, strict=True))
    ]
    still_open = [axis for axis, size in enumerate(shape) if size is None]
    batch = min(still_open, key=lambda axis: _batch_rank(declared[axis]), default=None)
    sizes = [
        int(axis == batch and _batch_rank(declared[axis]) < 2) if n is None else n
        for axis, n in enumerate(shape)
    ]
    stored_zero = info.quantization.zero_point[0] if info.quantization else "" if info.dtype.hasobject else 0
    return np.full(sizes, stored_zero, info.dtype)


def _batch_rank(size: object) -> int:
    """0 for a size that is named as a batch, 2 for one that is named as a length, and else 1."""
    name = str(size).lower()
    return 0 if "batch" in name else 2 if "past" in name or "len" in name else 1
