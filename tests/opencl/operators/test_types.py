"""Element types other than float32, and quantisation."""

import numpy as np
import pytest

from tests.opencl.operators.bundle import reference

SIZES = ({"n": 3, "m": 37}, {"n": 5, "m": 70})


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_integers(bundle, dtype):
    model = bundle()
    limits = np.iinfo(dtype)
    a = model.input(("n", "m"), dtype, (max(limits.min + 1, -(2**40)), min(limits.max, 2**40)))
    b = model.input(("m",), dtype, (max(limits.min, -9), 9), then=lambda values: values | 1)
    for op in ("Add", "Mul", "Div", "Mod", "Min", "Less", "BitwiseXor"):
        model.add(op, a, b)
    for op in ("Abs", "Sign", "BitwiseNot"):
        model.add(op, a)
    model.add("Where", model.add("Greater", a, b), a, b)
    model.add("Cast", a, to=np.float32)
    model.add("Cast", a, to=np.bool_)
    model.add("ArgMax", a, axis=1)
    model.add("TopK", a, [4], outputs=2)
    model.check(*SIZES, oracle=reference)


def test_powers_at_the_edges(bundle):
    model = bundle()
    base = model.input((8,), "int64", then=lambda _: np.int64([0, 0, 1, -1, -1, 2, 3, -2]))
    model.add(
        "Pow", base, model.input((8,), "int64", then=lambda _: np.int64([0, 64, -7, 129, -3, -1, 20, 5]))
    )
    model.check()


def test_booleans(bundle):
    model = bundle()
    a, b = model.input(("n", "m"), "bool", (0, 2)), model.input(("m",), "bool", (0, 2))
    for op in ("And", "Xor", "Equal"):
        model.add(op, a, b)
    rare = model.input(("n", "m"), then=lambda values: values - 2)
    for axis in (0, 1):
        model.add("ReduceMax", model.graph.op("Greater", rare, 0), [axis])
    model.add("Concat", a, model.graph.op("Not", a), axis=1)
    model.add("Pad", a, [1, 0, 0, 2], np.True_)
    model.add("Trilu", a)
    model.add("Gather", a, [2, 0], axis=1)
    model.check(*SIZES, oracle=reference)


def test_float16(bundle):
    model = bundle()
    x = model.input(("n", 6, 5, "m"), "float16")
    scale, bias = model.values((2, 6), "float16")
    model.add("InstanceNormalization", x, scale, bias)
    model.add("Resize", x, None, np.float32([1, 1, 2, 1.5]), mode="linear")
    model.add("ConvTranspose", x, model.values((6, 2, 3, 3), "float16"), strides=[2, 2])
    model.add("Softmax", x)
    model.add("ArgMax", x, axis=3)
    model.add("TopK", x, [2], outputs=2)
    model.add("CumSum", x, 1)
    model.add("ReduceL2", model.input(("n", "m"), "float16", (200, 400)), [1])
    model.add("ReduceMean", model.input(("n", 5000), "float16", (20, 40)), [1])
    model.add("Pad", x, [0, 0, 0, 1, 0, 0, 2, 0], np.float16(3))
    model.check(*SIZES)


def test_quantisation(bundle):
    model = bundle()
    x = model.input(("n", 12, "m"))
    for dtype, shape, options in [("uint8", (), {}), ("int8", (12,), {}), ("int16", (12,), {"axis": -2})]:
        scale, zero = model.values(shape, between=(0.005, 0.02)), model.values(shape, dtype, (0, 20))
        model.add(
            "DequantizeLinear", model.add("QuantizeLinear", x, scale, zero, **options), scale, zero, **options
        )
    blocks = model.values((3, 21), between=(0.01, 0.02)), model.values((3, 21), "int8", (-9, 9))
    weights = model.graph.op(
        "DequantizeLinear", model.values((12, 21), "int8", (-128, 128)), *blocks, axis=0, block_size=5
    )
    model.add("MatMul", model.input(("n", 12)), weights)
    model.add("DynamicQuantizeLinear", x, outputs=3)
    model.add("DynamicQuantizeLinear", model.input(("m",), then=np.zeros_like), outputs=3)
    model.check(*SIZES)


def test_integer_matmuls(bundle):
    model = bundle()
    a, image = (
        model.input(("n", "m", 67), "uint8", (0, 256)),
        model.input(("n", 10, 9, "m"), "uint8", (0, 256)),
    )
    matrix, zero = model.values((67, 35), "uint8", (0, 256)), np.uint8(121)
    model.add("MatMulInteger", a, matrix, zero, model.values((35,), "uint8", (100, 150)))
    model.add(
        "QLinearMatMul",
        a,
        0.02,
        zero,
        matrix,
        model.values((35,), between=(0.01, 0.02)),
        np.full(35, zero),
        0.2,
        zero,
        steps=1,
    )
    model.add(
        "ConvInteger", image, model.values((7, 10, 3, 3), "uint8", (0, 256)), zero, zero, pads=[1, 1, 1, 1]
    )
    for group in (1, 10):
        filters = (
            model.values((20, 10 // group, 3, 2), "uint8", (0, 256)),
            model.values((20,), between=(0.01, 0.02)),
        )
        bias = model.values((20,), "int32", (-9000, 9000))
        model.add(
            "QLinearConv",
            image,
            0.02,
            zero,
            *filters,
            zero,
            0.2,
            zero,
            bias,
            group=group,
            pads=[1, 0, 1, 1],
            steps=1,
        )
    model.check(*SIZES)
