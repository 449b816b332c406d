"""Convolutions and poolings whose channels are on the last axis. A transposition costs no kernel."""

from typing import Any

from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.linear import fused_conv
from clinfer_server.passes.expansion.quantised import quantised
from clinfer_server.passes.expansion.table import expansion


def channels_first(out: Builder, x: str, rank: int) -> str:
    return x and out.transpose(x, 0, rank - 1, *range(1, rank - 1))


def channels_to_end(out: Builder, x: str, rank: int) -> str:
    return out.transpose(x, 0, *range(2, rank), 1)


@expansion("com.microsoft.NhwcConv")
def nhwc_conv(out: Builder, x: str, weights: str, bias: str = "", **window: Any) -> str:
    """Its weights too have their channels last, though its documentation says otherwise."""
    rank = out.rank(weights)
    y = out.emit("Conv", channels_first(out, x, rank), channels_first(out, weights, rank), bias, **window)
    return channels_to_end(out, y, rank)


@expansion("com.microsoft.NhwcFusedConv")
def nhwc_fused_conv(
    out: Builder, x: str, weights: str, bias: str = "", residual: str = "", **attributes: Any
) -> str:
    rank = out.rank(weights)
    x, residual = (channels_first(out, each, rank) for each in (x, residual))
    return channels_to_end(out, fused_conv(out, x, weights, bias, residual, **attributes), rank)


@expansion("com.microsoft.QLinearConv")
def qlinear_conv(out: Builder, x: str, *others: str, channels_last: int = 0, **window: Any) -> str:
    if not channels_last:
        return out.emit("QLinearConv", x, *others, **window)
    rank = out.rank(others[2])
    return channels_to_end(
        out, out.emit("QLinearConv", channels_first(out, x, rank), *others, **window), rank
    )


@expansion("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(out: Builder, x: str, **window: Any) -> str:
    rank = len(window["kernel_shape"]) + 2
    first = channels_first(out, x, rank)
    if out.opset >= 12:
        return channels_to_end(out, out.emit("MaxPool", first, **window), rank)
    # MaxPool takes 8-bit integers only since then.
    pooled = out.emit("MaxPool", out.widened(first), **window)
    return channels_to_end(out, out.narrowed(pooled, x), rank)


@expansion("com.microsoft.QLinearAveragePool com.microsoft.QLinearGlobalAveragePool")
def qlinear_average_pool(
    out: Builder,
    x: str,
    x_scale: str,
    x_zero: str = "",
    scale: str = "",
    zero: str = "",
    *,
    channels_last: int = 0,
    **window: Any,
) -> str | None:
    """With the channels first, they have a kernel."""
    if not channels_last:
        return None
    rank = out.rank(x)
    real = out.emit("DequantizeLinear", channels_first(out, x, rank), x_scale, x_zero)
    pooled = out.emit(out.node.op.removeprefix("QLinear"), real, **window)
    return channels_to_end(out, quantised(out, pooled, scale, zero, like=x), rank)
