"""Reads one signature of a TFLite file as a graph, with its metadata."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace

from clinfer.descriptions import Direction
from clinfer.errors import InvalidArgumentError, InvalidModelError, UnsupportedError
from clinfer.tensor_info import TensorInfo
from clinfer_server.formats.metadata import FileState, Metadata, Model
from clinfer_server.formats.tflite.builder import Builder, ModelTotals
from clinfer_server.formats.tflite.call import ONE_STEP
from clinfer_server.formats.tflite.file import (
    MALFORMED,
    RESOURCE,
    Signature,
    Subgraph,
    TfliteFile,
    TfliteTensor,
)
from clinfer_server.formats.tflite.metadata import read_metadata
from clinfer_server.formats.tflite.translation import Translator, check_operators
from clinfer_server.formats.tflite.variables import Variables
from clinfer_server.graph import Graph


def read_tflite(data: memoryview, wanted: str | None) -> Model:
    """Without a `wanted` signature, the first subgraph is read, as LiteRT's interpreter would run it."""
    try:
        file = TfliteFile(data)
        key = _signature_key(file, wanted)
        signature = Signature(0, {}, {}) if key is None else file.signature(key)
        main, *called = _reachable(file, signature.subgraph)
    except MALFORMED:
        raise InvalidModelError(
            "the TFLite file is truncated or damaged; download or copy it again"
        ) from None
    check_operators([main, *called])
    if not main.outputs:
        raise InvalidModelError("the model has no outputs")

    graph, infos, variables, _ = _translated(file, len(data), main, ())
    state = None
    if variables.assigned:
        stateful, _, kept, pairs = _translated(file, len(data), main, variables.assigned)
        has_resources = any(not isinstance(key, TfliteTensor) for key in variables.assigned)
        needs_state = has_resources or any(each.code in ONE_STEP for each in main.operators)
        initial = {each.input.name: each.first for each in kept.kept.values()}
        state = FileState(pairs, initial, None if needs_state else stateful) if pairs else None
        graph = stateful if needs_state else graph
    inputs, outputs = ([infos[tensor] for tensor in each] for each in (main.inputs, main.outputs))
    aliases = (
        *_aliases("input", signature.inputs, {each: infos[each].name for each in main.inputs}),
        *_aliases("output", signature.outputs, {each: infos[each].name for each in main.outputs}),
    )
    properties, labels = read_metadata(file, signature.subgraph, inputs, outputs)
    return Model(graph, Metadata(properties, labels, dict(aliases), key or "", tuple(file.signatures), state))


def _translated(
    file: TfliteFile, size: int, main: Subgraph, kept: Collection[Hashable]
) -> tuple[Graph, dict[TfliteTensor, TensorInfo], Variables, dict[str, str]]:
    """The graph, its own inputs and outputs, and the pairs that it gains for the `kept` variables."""
    builder = Builder(ModelTotals(size))
    builder.totals.variables = variables = Variables(builder, kept)
    infos = {each: _info(each, main, builder) for each in dict.fromkeys((*main.inputs, *main.outputs))}
    values = Translator(file).inline(builder, main, [infos[tensor].name for tensor in main.inputs])
    inputs = [infos[tensor] for tensor in dict.fromkeys(main.inputs)]
    results, pairs = dict(zip((infos[tensor] for tensor in main.outputs), values, strict=True)), {}
    for key, (info, _) in variables.kept.items():
        pairs[info.name] = builder.totals.names.fresh(f"{info.name}/next")
        inputs.append(info)
        results[replace(info, name=pairs[info.name])] = variables.assigned[key]
    return builder.finish(inputs, list(results.items())), infos, variables, pairs


def _signature_key(file: TfliteFile, wanted: str | None) -> str | None:
    if not wanted:
        return next((key for key, subgraph in file.signatures.items() if subgraph == 0), None)
    if wanted not in file.signatures:
        raise InvalidArgumentError(
            f"the model has no signature {wanted!r}; it has {list(file.signatures) or 'none'}"
        )
    return wanted


def _reachable(file: TfliteFile, first: int) -> list[Subgraph]:
    """That subgraph, then all that it runs."""
    order, seen = [first], {first}
    for index in order:
        called = {each for operator in file.subgraph(index).operators for each in operator.options.subgraphs}
        order += sorted(called - seen)
        seen |= called
    return [file.subgraph(index) for index in order]


def _info(tensor: TfliteTensor, main: Subgraph, builder: Builder) -> TensorInfo:
    if tensor.dtype.kind == "c":
        raise UnsupportedError(f"{tensor.name!r} is complex, which a network's inputs and outputs cannot be")
    if tensor.dtype == RESOURCE:
        raise UnsupportedError(
            f"{tensor.name!r} is a resource, which a network's inputs and outputs cannot be"
        )
    # A result of unknown rank is written like a scalar.
    shape = tensor.shape if tensor.shape or tensor in main.inputs else None
    name = builder.totals.names.fresh(tensor.name or "tensor")
    return TensorInfo(name, tensor.dtype, shape, tensor.quantization)


def _aliases(
    direction: Direction, keys: Mapping[TfliteTensor, str], names: Mapping[TfliteTensor, str]
) -> Iterator[tuple[tuple[Direction, str], str]]:
    """A key that would stand for two tensors is no alias."""
    taken = set(names.values())
    for tensor, name in names.items():
        if (key := keys.get(tensor)) and (key == name or key not in taken):
            taken.add(key)
            yield (direction, name), key
