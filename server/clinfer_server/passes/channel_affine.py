"""Batch-norm folding: moves a per-channel scale and shift into the preceding convolution or matmul."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.graph import Node
from clinfer_server.passes.editor import Editor


class _Channels(NamedTuple):
    """The channel axis of a convolution's or matmul's result. `axis` counts from the end."""

    size: int
    axis: int
    rank: int | None


class _Affine(NamedTuple):
    scale: Array
    shift: Array


def fold_channel_affine(editor: Editor) -> None:
    for node in editor.nodes("Conv", "ConvTranspose", "Gemm", "MatMul"):
        if not all(name in editor.constants for name in node.inputs[1:] if name):
            continue
        weights = editor.constants[node.inputs[1]]
        channels = _channels(editor, node, weights)
        if channels and weights.dtype.kind == "f" and weights.size:
            _fold_followers(editor, node, weights, channels)


def _channels(editor: Editor, node: Node, weights: Array) -> _Channels | None:
    if node.op in ("Gemm", "MatMul"):
        if weights.ndim != 2:
            return None
        is_matrix = node.op == "Gemm" and editor.opsets[""] < 29
        rank = 2 if is_matrix else editor.rank(node.outputs[0])
        return _Channels(weights.shape[0 if node.attributes.get("transB") else 1], -1, rank)
    groups = node.attributes.get("group", 1)
    if weights.ndim < 3 or groups < 1 or len(weights) % groups:
        return None
    size = len(weights) if node.op == "Conv" else weights.shape[1] * groups
    return _Channels(size, 1 - weights.ndim, weights.ndim)


def _fold_followers(editor: Editor, node: Node, weights: Array, channels: _Channels) -> None:
    bias = editor.constants[node.inputs[2]] if any(node.inputs[2:]) else np.zeros(1)
    if bias.shape[-1:] not in ((), (1,), (channels.size,)):
        return
    ones = np.ones(channels.size)  # a convolution's bias must have a value for each channel
    total = _Affine(ones, bias * ones * node.attributes.get("beta", 1.0))
    result = node.outputs[0]
    followers = []
    with np.errstate(all="ignore"):
        while follower := editor.sole_reader(result, "BatchNormalization", "Add", "Sub", "Mul", "Div"):
            affine = _as_affine(editor, follower, result, channels)
            if affine is None:
                break
            total = _Affine(total.scale * affine.scale, total.shift * affine.scale + affine.shift)
            followers.append(follower)
            result = follower.outputs[0]
        scale, shift = (values.astype(weights.dtype) for values in total)
        is_scaled = bool((scale != 1).any())
        # MatMul has no bias, so one Add remains; with no scale to fold there is nothing to gain.
        if not followers or (node.op == "MatMul" and not is_scaled):
            return
        if is_scaled:
            # Weights that several nodes share would have to be copied for each.
            if not editor.has_one_reader(node.inputs[1]):
                return
            weights = _scaled(node, weights, scale)
    if not np.isfinite(shift).all() or (is_scaled and not np.isfinite(weights).all()):
        return

    inputs = [node.inputs[0], editor.add_constant(node.inputs[1], weights) if is_scaled else node.inputs[1]]
    attributes = {key: value for key, value in node.attributes.items() if key != "beta"}
    bias_name = editor.add_constant(f"{node.name}/bias", shift)
    for follower in followers:
        editor.replace(follower)
    if node.op != "MatMul":
        editor.replace(
            node, replace(node, inputs=(*inputs, bias_name), outputs=(result,), attributes=attributes)
        )
    elif shift.any():
        add = editor.new_node(node, "Add", [node.outputs[0], bias_name], result)
        editor.replace(node, replace(node, inputs=tuple(inputs)), add)
    else:
        editor.replace(node, replace(node, inputs=tuple(inputs), outputs=(result,)))


def _as_affine(editor: Editor, node: Node, source: str, channels: _Channels) -> _Affine | None:
    others = [editor.constants.get(name) for name in node.inputs if name != source]
    operands = [value.astype(np.float64) for value in others if value is not None]
    if len(operands) != len(node.inputs) - 1:
        return None
    if node.op == "BatchNormalization":
        trains = node.attributes.get("training_mode") or any(node.outputs[1:])
        fits = channels.rank == 1 - channels.axis and all(each.shape == (channels.size,) for each in operands)
        if trains or not fits or node.inputs[0] != source:
            return None
        gain, offset, mean, variance = operands
        scale = gain / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
        return _Affine(scale, offset - mean * scale)

    [operand] = operands
    per_channel = (
        operand.ndim >= -channels.axis and operand.shape[channels.axis] == operand.size == channels.size
    )
    if operand.ndim > (channels.rank or 1) or not (operand.size == 1 or per_channel):
        return None
    values, one, zero = operand.ravel(), np.ones(1), np.zeros(1)
    match node.op, node.inputs[0] == source:
        case "Add", _:
            return _Affine(one, values)
        case "Mul", _:
            return _Affine(values, zero)
        case "Sub", True:
            return _Affine(one, -values)
        case "Div", True:
            return _Affine(1 / values, zero)
    return None


def _scaled(node: Node, weights: Array, scale: Array) -> Array:
    grouped: Array = weights
    if node.op == "ConvTranspose":
        groups = node.attributes.get("group", 1)
        grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        scale = scale.reshape(groups, 1, -1, 1)
    elif node.op == "Conv" or node.attributes.get("transB"):
        grouped, scale = weights.reshape(len(weights), -1), scale[:, None]
    scaled: Array = grouped * scale
    return scaled.reshape(weights.shape)
