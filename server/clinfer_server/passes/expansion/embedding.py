"""BERT's first layer: the sum of a token's, a position's and a segment's embeddings, normalised."""

import numpy as np

from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.normalisation import normalised
from clinfer_server.passes.expansion.table import expansion


def _rows(out: Builder, table: str, ids: str) -> str:
    return out.emit("Gather", table, ids) if table or ids else ""


def _positions(out: Builder, ids: str) -> str:
    length = out.emit("Gather", out.emit("Shape", ids), np.int64(1))
    return out.emit("Range", np.int64(0), length, np.int64(1))


def _token_counts(out: Builder, ids: str, mask: str) -> str:
    """The output `mask_index`, which is 0 with no mask."""
    if not mask:
        return out.emit("ConstantOfShape", out.size(ids, 0), value=np.zeros(1, np.int32))
    is_token = out.emit("Equal", mask, np.ones((), out.dtype(mask)))
    return out.emit("ReduceSum", out.cast(is_token, np.int32), axes=[1], keepdims=0)


@expansion("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    out: Builder,
    ids: str,
    segment_ids: str = "",
    words: str = "",
    positions: str = "",
    segments: str = "",
    scale: str = "",
    bias: str = "",
    mask: str = "",
    position_ids: str = "",
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[str, ...]:
    """`mask_index_type` only guides ONNX Runtime's shape inference."""
    lookups = (words, ids), (positions, position_ids or _positions(out, ids)), (segments, segment_ids)
    total = out.add(*(out.widened(_rows(out, *each)) for each in lookups))
    y, _, _ = normalised(out, total, out.widened(scale), out.widened(bias), epsilon=epsilon)
    return out.narrowed(y, words), _token_counts(out, ids, mask), out.narrowed(total, words)


@expansion("com.microsoft.QEmbedLayerNormalization")
def quantised_embed_layer_normalization(
    out: Builder, ids: str, *others: str, epsilon: float = 1e-12
) -> tuple[str, ...]:
    segment_ids, words, positions, segments, scale, bias, mask, *parameters = others
    lookups = (words, ids), (positions, _positions(out, ids)), (segments, segment_ids)
    codes = *(_rows(out, *each) for each in lookups), scale, bias
    *terms, scale, bias = (
        each and out.emit("DequantizeLinear", each, step, zero)
        for each, step, zero in zip(codes, parameters[:5], parameters[5:], strict=True)
    )
    y, _, _ = normalised(out, out.add(*terms), scale, bias, epsilon=epsilon)
    return y, _token_counts(out, ids, mask)
