"""Operators on images, at sizes that no vector width divides."""

import itertools

import numpy as np
import pytest

from tests.opencl.operators.bundle import reference

IMAGE = ("n", 19, "h", "w")
SIZES = ({"n": 2, "h": 13, "w": 21}, {"n": 3, "h": 18, "w": 37})


def scales(height, width):
    return np.array([1, 1, height, width], np.float32)


def test_padding(bundle):
    model = bundle()
    x = model.input(IMAGE)
    for mode in ("constant", "edge", "reflect", "wrap"):
        model.add("Pad", x, [0, 1, 3, 0, 0, 2, 1, 7], 1.5, mode=mode)
    for mode in ("constant", "edge", "reflect"):
        model.add("Pad", x, [-2, 3, 4, -5], None, [2, -1], mode=mode)
    model.add("Conv", model.graph.op("Pad", x, [0, 0, 1, 2, 0, 0, 2, 1], -1.0), model.weights(5, 19, 3, 3))
    model.add("Pad", model.input(("h", "w"), "int64", (-9, 9)), [1, 2, 3, 4], 7)
    model.check(*SIZES)


def test_pads_may_be_longer_than_the_axis(bundle):
    model, modes = bundle(), ("reflect", "wrap")
    x = model.input((1, 3))
    for mode in modes:
        model.add("Pad", x, [2, 11, 3, 8], mode=mode)
    model.check(oracle=lambda _, feeds: [np.pad(feeds["input0"], [(2, 3), (11, 8)], mode) for mode in modes])


def test_resizing(bundle):
    model = bundle()
    x = model.input(IMAGE)
    pairs = [
        ("asymmetric", "floor"),
        ("half_pixel", "round_prefer_floor"),
        ("align_corners", "round_prefer_ceil"),
    ]
    for (transformation, rounding), factors in itertools.product(pairs, [(2, 3), (0.7, 1.3)]):
        options = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
        model.add("Resize", x, None, scales(*factors), **options)
    for mode, transformation in [
        ("linear", "pytorch_half_pixel"),
        ("linear", "align_corners"),
        ("cubic", "half_pixel"),
    ]:
        model.add(
            "Resize", x, None, scales(1.7, 0.5), mode=mode, coordinate_transformation_mode=transformation
        )
    sizes = model.graph.op("Shape", x) + np.array([0, 0, 4, -3])
    model.add("Resize", x, None, None, sizes, mode="linear")
    model.add(
        "Resize", x, None, None, sizes, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
    model.add("Resize", x, None, scales(0.4, 0.3), mode="linear", antialias=1, exclude_outside=1)
    model.check(*SIZES)


def test_transposed_convolution(bundle):
    model = bundle()
    x = model.input(("n", 18, "h", "w"))
    model.add("ConvTranspose", x, model.weights(18, 7, 2, 2), model.weights(7), strides=[2, 2])
    model.add("ConvTranspose", x, model.weights(18, 20, 4, 4), strides=[2, 2], pads=[1, 1, 1, 1])
    model.add(
        "ConvTranspose",
        x,
        model.weights(18, 1, 3, 3),
        strides=[2, 2],
        pads=[1, 0, 1, 2],
        output_padding=[1, 1],
        group=18,
    )
    model.add("ConvTranspose", x, model.weights(18, 5, 3, 2), strides=[3, 2], dilations=[2, 3], group=2)
    model.add("ConvTranspose", x, model.weights(18, 3, 1, 2), strides=[2, 2], output_padding=[1, 1])
    model.add("ConvTranspose", x, model.weights(18, 3, 3, 5), strides=[2, 2], auto_pad="SAME_UPPER")
    model.add("ConvTranspose", model.input((1, 6, "w")), model.input((6, 3, 16)), strides=[8], pads=[4, 4])
    model.check(*SIZES)


def test_pooling_and_normalisation(bundle):
    model = bundle()
    x = model.input(IMAGE)
    ties = model.input(IMAGE, then=np.round)
    for order in (0, 1):
        model.add(
            "MaxPool",
            ties,
            outputs=2,
            kernel_shape=[3, 2],
            strides=[2, 1],
            pads=[1, 0, 1, 1],
            storage_order=order,
        )
    model.add("AveragePool", x, kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2])
    model.add("LpPool", x, kernel_shape=[2, 3], p=3)
    model.add("InstanceNormalization", x, model.weights(19), model.weights(19))
    model.add(
        "GroupNormalization",
        model.input(("n", 12, "h", "w")),
        model.weights(12),
        model.weights(12),
        num_groups=3,
    )
    model.add("LRN", x, size=5, alpha=0.1)
    model.add("LpNormalization", x, axis=1, p=1)
    model.check(*SIZES)


def test_sampling(bundle):
    model = bundle(20)
    x, grid = model.input(IMAGE), model.input(("n", 9, "w", 2), between=(-2.5, 2.5))
    for mode, padding, corners in [
        ("linear", "zeros", 0),
        ("linear", "reflection", 1),
        ("nearest", "border", 1),
        ("nearest", "reflection", 0),
        ("cubic", "zeros", 0),
    ]:
        model.add("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=corners)
    boxes = model.input(("h", 4), between=(-8, 60), then=np.sort)
    images = model.input(("h",), "int64", (0, 2))
    model.add(
        "RoiAlign", x, boxes, images, output_height=3, output_width=7, sampling_ratio=2, spatial_scale=0.5
    )
    model.check(*SIZES)


def test_wild_coordinates_read_inside_the_image(bundle):
    model = bundle()
    wild = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9, -3e9, 5], np.float32)
    grid = model.input((1, 4, 16, 2), then=lambda values: np.resize(wild, values.shape))
    model.add(
        "GridSample", model.input((1, 1, 5, 5), between=(1, 2)), grid, mode="nearest", padding_mode="border"
    )
    (result,) = model.load().run(model.feeds()).values()
    assert ((result >= 1) & (result <= 2)).all()


def test_deformable_convolution(bundle):
    model = bundle()
    x, offsets, mask = model.input((2, 8, 6, 7)), model.input((2, 24, 6, 4)), model.input((2, 12, 6, 4))
    geometry = {"pads": [1, 1, 1, 0], "strides": [1, 2], "dilations": [1, 1], "kernel_shape": [3, 2]}
    model.add(
        "DeformConv",
        x,
        model.weights(6, 4, 3, 2),
        offsets,
        model.weights(6),
        mask,
        group=2,
        offset_group=2,
        **geometry,
    )
    model.check(oracle=reference)


@pytest.mark.parametrize("opset", [7, 10])
def test_old_opsets(bundle, opset):
    model = bundle(opset)
    x = model.input((2, 8, 7, 9))
    for mode in ("nearest", "linear"):
        if opset == 7:
            model.add("Upsample", x, scales=[1, 1, 2, 1.5], mode=mode)
        else:
            model.add("Resize", x, scales(0.6, 2.5), mode=mode)
    model.add("Pad", x, pads=[0, 0, 1, 2, 0, 1, 0, 3], value=2.0)
    model.add("Clip", x, min=-0.5)
    model.add("Softmax", x, axis=2)
    model.add("Hardmax", x)
    model.add("ReduceSum", x, axes=[1, 3])
    model.add("Split", x, outputs=2, axis=1, split=[3, 5])
    model.add("Dropout", x, ratio=0.5)
    model.add("DepthToSpace", x, blocksize=2)
    model.add("GlobalLpPool", x, p=3)
    if opset == 7:
        model.add("TopK", x, outputs=2, k=3)
        model.add("Slice", x, starts=[1], ends=[-1], axes=[2])
    model.check()
