"""Translations of image operators. TFLite is NHWC and ONNX is NCHW, so each gets two Transposes."""

import struct
from collections.abc import Sequence
from functools import partial
from typing import Any

import tflite

from clinfer_server.formats.tflite.builder import Value, int64
from clinfer_server.formats.tflite.call import TfliteCall, Translation

_SAME_IN_C = 1
"""TfLitePadding's code, which custom operators use. The schema's is different."""


def _channels_first(call: TfliteCall, index: int = 0) -> Value:
    last = call.rank(index) - 1
    return call.b.transpose(call[index], (0, last, *range(1, last)))


def _channels_last(call: TfliteCall, value: Value, like: int = 0) -> Value:
    return call.b.transpose(value, (0, *range(2, call.rank(like)), 1))


def _same_padding(size: int, kernel: int, stride: int) -> int:
    return max(kernel - 1 - (size - 1) % stride, 0)


def _window(call: TfliteCall, kernel: Sequence[Any], *, dilated: bool) -> dict[str, Any]:
    axes = "DHW"[-len(kernel) :]
    strides = [call.options[f"Stride{axis}"] for axis in axes]
    dilations = [call.options[f"Dilation{axis}Factor"] if dilated else 1 for axis in axes]
    attributes = {"kernel_shape": list(kernel), "strides": strides}
    if dilated:  # ONNX Runtime's 8-bit pooling refuses the attribute
        attributes["dilations"] = dilations
    if call.options["Padding"] == tflite.Padding.VALID:
        return attributes
    totals = []
    for size, extent, stride, dilation in zip(
        call.tensor(0).shape[1:-1], kernel, strides, dilations, strict=True
    ):
        if size is None and stride != 1:
            return {**attributes, "auto_pad": "SAME_UPPER"}
        totals.append(_same_padding(size or 1, (extent - 1) * dilation + 1, stride))
    return {**attributes, "pads": [total // 2 for total in totals] + [total - total // 2 for total in totals]}


def _convolution(call: TfliteCall, perm: Sequence[int], groups: int) -> Value:
    kernel = [call.tensor(1).shape[axis] for axis in perm[2:]]
    weights, bias = call.b.transpose(call.weights(1), perm), call.bias(2)
    inputs = [_channels_first(call), weights, *([] if bias is None else [bias])]
    y = call.b.op("Conv", *inputs, group=groups, **_window(call, kernel, dilated=True))
    return _channels_last(call, call.activated(y))


def _conv_2d(call: TfliteCall) -> Value:
    channels, per_group = call.tensor(0).shape[-1], call.tensor(1).shape[-1]
    return _convolution(call, (0, 3, 1, 2), channels // per_group if channels and per_group else 1)


def _depthwise_conv_2d(call: TfliteCall) -> Value:
    filters: Any = call.tensor(1).shape[-1]
    groups = call.tensor(0).shape[-1] or filters // max(call.options["DepthMultiplier"], 1)
    return _convolution(call, (3, 0, 1, 2), groups)


def _transposed(
    call: TfliteCall,
    data: int,
    bias: Value | None,
    sizes: Sequence[int | None],
    strides: list[int],
    *,
    same: bool,
    dilations: Sequence[int] = (1, 1),
) -> Value:
    """The result, channels first, with the sides in `sizes`: the stride's multiple where they are open."""
    perm = (3, 0, 1, 2) if len(strides) == 2 else (4, 3, 0, 1, 2)
    kernel: Any = [call.tensor(1).shape[axis] for axis in perm[2:]]
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    before, after = [], []
    for given, wanted, extent, stride in zip(
        call.tensor(data).shape[1:-1], sizes, extents, strides, strict=True
    ):
        if given is None or wanted is None:
            given, wanted = 1, stride if same else max(extent, stride)
        before.append(_same_padding(wanted, extent, stride) // 2 if same else 0)
        after.append((given - 1) * stride + extent - before[-1] - wanted)
    return call.b.op(
        "ConvTranspose",
        _channels_first(call, data),
        call.b.transpose(call.weights(1, data), perm),
        *([] if bias is None else [bias]),
        kernel_shape=list(kernel),
        strides=strides,
        dilations=list(dilations),
        pads=before + [max(size, 0) for size in after],
        output_padding=[max(-size, 0) for size in after],
    )


def _transpose_conv(axes: str, call: TfliteCall) -> Value:
    is_computed = isinstance(call[0], str)
    sizes = call.result.shape[1:-1] if is_computed else call.ints(0)[1:-1]
    strides = [call.options[f"Stride{axis}"] for axis in axes]
    dilations = [call.options[f"Dilation{axis}Factor"] if "D" in axes else 1 for axis in axes]
    y = _transposed(
        call,
        2,
        call.bias(3),
        sizes,
        strides,
        same=call.options["Padding"] == tflite.Padding.SAME,
        dilations=dilations,
    )
    y = _channels_last(call, call.activated(y, like=2), like=2)
    # A size that had to be assumed is held to the one that the model computes.
    is_assumed = None in (*sizes, *call.tensor(2).shape[1:-1])
    return call.b.reshape(y, call.indices(0)) if is_assumed else y


def _transpose_conv_with_bias(call: TfliteCall) -> Value:
    padding, stride_w, stride_h = struct.unpack_from("<3i", call.operator.custom_options)
    sizes, strides = call.result.shape[1:3], [stride_h, stride_w]
    return _channels_last(
        call, _transposed(call, 0, call.bias(2), sizes, strides, same=padding == _SAME_IN_C)
    )


def _pooled(op: str, call: TfliteCall, x: Value) -> Value:
    kernel = [call.options["FilterHeight"], call.options["FilterWidth"]]
    return call.b.op(op, x, **_window(call, kernel, dilated=False))


def _pool(op: str, call: TfliteCall) -> Value:
    return _channels_last(call, call.activated(_pooled(op, call, _channels_first(call))))


def _l2_pool(call: TfliteCall) -> Value:
    x = _channels_first(call)
    mean_square = _pooled("AveragePool", call, call.b.op("Mul", x, x))
    return _channels_last(call, call.activated(call.b.op("Sqrt", mean_square)))


def _resize(mode: str, call: TfliteCall) -> Value:
    if call.options["AlignCorners"]:
        coordinates = "align_corners"
    else:
        coordinates = "half_pixel" if call.options["HalfPixelCenters"] else "asymmetric"
    y = call.b.op(
        "Resize",
        _channels_first(call),
        None,
        None,
        call.b.vector([*(call.sizes(0)[axis] for axis in (0, 3)), call.indices(1)]),
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode="floor" if coordinates == "asymmetric" else "round_prefer_ceil",
    )
    return _channels_last(call, y)


def _rearrange_blocks(op: str, call: TfliteCall) -> Value:
    return _channels_last(call, call.b.op(op, _channels_first(call), blocksize=call.options["BlockSize"]))


def _local_response_normalization(call: TfliteCall) -> Value:
    size = 2 * call.options["Radius"] + 1
    alpha, beta, bias = (float(call.options[name]) for name in ("Alpha", "Beta", "Bias"))
    y = call.b.op("LRN", _channels_first(call), size=size, alpha=alpha * size, beta=beta, bias=bias)
    return _channels_last(call, y)


def _padded(call: TfliteCall, x: Value, index: int, axes: Sequence[int], fill: Value | None = None) -> Value:
    """`x` padded with zeros or `fill`, by these rows of the [before, after] pairs in input `index`."""
    pairs = call.b.op("Gather", call.indices(index), int64(axes))
    pads = call.b.reshape(call.b.transpose(pairs, (1, 0)), [-1])
    return call.b.op("Pad", x, pads, *([] if fill is None else [fill]))


def _pad(call: TfliteCall) -> Value:
    if call.tensor(1).shape == (0, 2):  # of a scalar
        return call[0]
    fill = call.b.reshape(call[2], []) if call.has(2) else None
    if call.rank(0) != 4:
        return _padded(call, call[0], 1, range(call.rank(0)), fill)
    # With channels first, the padding can become part of the convolution after it.
    return _channels_last(call, _padded(call, _channels_first(call), 1, (0, 3, 1, 2), fill))


SPATIAL: dict[str, Translation] = {
    "AVERAGE_POOL_2D": partial(_pool, "AveragePool"),
    "CONV_2D": _conv_2d,
    "CONV_3D": lambda call: _convolution(call, (4, 3, 0, 1, 2), 1),
    "CONV_3D_TRANSPOSE": partial(_transpose_conv, "DHW"),
    "DEPTH_TO_SPACE": partial(_rearrange_blocks, "DepthToSpace"),
    "DEPTHWISE_CONV_2D": _depthwise_conv_2d,
    "L2_POOL_2D": _l2_pool,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response_normalization,
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "PAD": _pad,
    "PADV2": _pad,
    "RESIZE_BILINEAR": partial(_resize, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "nearest"),
    "SPACE_TO_DEPTH": partial(_rearrange_blocks, "SpaceToDepth"),
    "TRANSPOSE_CONV": partial(_transpose_conv, "HW"),
    "custom Convolution2DTransposeBias": _transpose_conv_with_bias,
}
