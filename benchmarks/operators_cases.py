"""One operator to a case, by family, at sizes that no kernel was tuned to.

Among a case's inputs, a tuple is the shape of random floats that come with each request, and so is the data
of a `Random`. Anything else is a constant.
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto


class Random(NamedTuple):
    """Normal floats, or uniform values `between` two limits, of which the second is left out."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    between: tuple[float, float] | None = None
    is_constant: bool = False

    def draw(self, random):
        if self.between is None:
            return random.standard_normal(self.shape).astype(self.dtype)
        draw = random.uniform if np.dtype(self.dtype).kind == "f" else random.integers
        return draw(*self.between, self.shape).astype(self.dtype)


class Case:
    def __init__(self, op, *inputs, outputs=1, opset=24, **attributes):
        self.op, self.outputs, self.opset, self.attributes = op, outputs, opset, attributes
        self.inputs = [Random(each) if type(each) is tuple else each for each in inputs]

    def __str__(self):
        def describe(each):
            if not isinstance(each, Random):
                return str(each)
            return "x".join(map(str, each.shape)) + ("" if each.dtype == "float32" else f" {each.dtype}")

        inputs = [describe(each) for each in self.inputs if isinstance(each, Random | list | int)]
        attributes = [f"{name}={value}" for name, value in self.attributes.items() if name != "pads"]
        return f"{self.op} {', '.join(inputs + attributes)}"


def weights(*shape):
    return Random(shape, between=(-0.1, 0.1), is_constant=True)


def indices(limit, *shape):
    return Random(shape, "int64", (0, limit))


def positive(*shape):
    return Random(shape, between=(0.5, 2))


def pixels(*shape):
    return Random(shape, "uint8", (0, 256))


def codes(*shape):
    """7 bits, since ONNX Runtime's sums of two products saturate on processors without VNNI."""
    return Random(shape, "int8", (-64, 64), is_constant=True)


def conv(x, w, op="Conv", **attributes):
    dilation = attributes.get("dilations", [1])[0]
    return Case(op, x, weights(*w), pads=[taps // 2 * dilation for taps in w[2:]] * 2, **attributes)


def pool(op, x, window, stride, **attributes):
    pads = [taps // 2 for taps in window] * 2
    return Case(op, x, kernel_shape=window, strides=[stride] * len(window), pads=pads, **attributes)


def resize(x, sizes, **attributes):
    return Case("Resize", x, None, None, [*x[:2], *sizes], **attributes)


def recurrent(op, gates, x, hidden, ways=1):
    w, r = (weights(ways, gates * hidden, size) for size in (x[2], hidden))
    direction = "bidirectional" if ways == 2 else "forward"
    return Case(op, x, w, r, weights(ways, 2 * gates * hidden), hidden_size=hidden, direction=direction)


CUBE, IMAGE, PHOTO = (61, 127, 131), (2, 37, 83, 101), (1, 3, 431, 577)
STEP, WIDE_STEP, ZERO, MIDDLE = np.float32(0.02), np.float32(2), np.int8(0), np.uint8(121)

FAMILIES = {
    "convolution": [
        conv((1, 37, 53, 59), (43, 37, 3, 3)),
        conv((3, 5, 19, 23), (7, 5, 3, 3)),
        conv(PHOTO, (5, 3, 11, 11), strides=[3, 3]),
        conv((1, 3, 541, 961), (3, 3, 3, 3)),
        conv((1, 1, 301, 403), (1, 1, 15, 15)),
        conv((1, 19, 151, 149), (3, 19, 7, 7)),
        conv(IMAGE, (21, 37, 1, 1)),
        conv((1, 29, 47, 61), (31, 29, 3, 3), dilations=[5, 5]),
        conv((1, 515, 5, 7), (387, 515, 3, 3), strides=[2, 2]),
    ],
    "grouped convolution": [
        conv((1, 66, 45, 51), (78, 11, 3, 3), group=6),
        conv((1, 96, 37, 41), (96, 3, 3, 3), group=32),
        conv((1, 58, 37, 41), (58, 2, 5, 5), group=29),
        conv(IMAGE, (37, 1, 3, 3), group=37),
        conv((1, 52, 39, 43), (52, 1, 13, 13), group=52),
        conv((1, 13, 75, 77), (39, 1, 5, 5), group=13, strides=[2, 2]),
        conv(PHOTO, (3, 1, 9, 9), group=3),
    ],
    "1-D and 3-D convolution": [
        conv((1, 1, 48001), (37, 1, 251), strides=[7]),
        conv((2, 83, 1009), (67, 83, 5), dilations=[3]),
        conv((1, 147, 1501), (147, 1, 31), group=147),
        conv((1, 7, 13, 29, 31), (19, 7, 3, 3, 3)),
        conv((1, 22, 9, 27, 25), (22, 1, 3, 5, 5), group=22),
    ],
    "transposed convolution": [
        conv((1, 37, 29, 31), (37, 21, 4, 4), "ConvTranspose", strides=[2, 2]),
        conv((1, 19, 75, 77), (19, 3, 5, 5), "ConvTranspose", strides=[3, 3]),
        conv((1, 23, 41, 43), (23, 17, 3, 3), "ConvTranspose"),
        conv((1, 21, 47, 45), (21, 1, 4, 4), "ConvTranspose", strides=[2, 2], group=21),
        conv((1, 70, 403), (70, 35, 16), "ConvTranspose", strides=[8]),
        conv((1, 11, 7, 13, 15), (11, 9, 3, 3, 3), "ConvTranspose", strides=[2, 2, 2]),
        Case("Col2Im", (1, 13 * 9, 59 * 65), [61, 67], [3, 3]),
    ],
    "matrix product": [
        Case("MatMul", (211, 509), weights(509, 307)),
        Case("MatMul", (211, 509), (509, 307)),
        Case("MatMul", (1, 1531), weights(1531, 1021)),
        Case("MatMul", (1, 1531), (1531, 1021)),
        Case("MatMul", (1531, 1021), (1021,)),
        Case("MatMul", (20011, 7), weights(7, 5)),
        Case("MatMul", (5, 40009), (40009, 3)),
        Case("MatMul", (701, 1), (1, 907)),
        Case("MatMul", (7, 5, 53, 41), (7, 5, 41, 59)),
        Case("MatMul", (9001, 3, 3), (9001, 3, 3)),
        Case("MatMul", weights(301, 257), (3, 257, 19)),
        Case("Gemm", (257, 131), (193, 257), weights(193), transA=1, transB=1),
        Case("Gemm", (3, 769), (1009, 769), transB=1),
    ],
    "einsum and attention": [
        Case("Einsum", (3, 67, 5, 43), (3, 71, 5, 43), equation="bqhd,bkhd->bhqk"),
        Case("Einsum", (1009, 257), (1009, 257), equation="ij,ij->i"),
        Case("Einsum", (37, 59), (59, 211), (211, 83), equation="ij,jk,kl->il"),
        Case("Einsum", (2, 19, 23, 29), (29, 23, 31), equation="bixy,yxo->bio"),
        Case("Attention", (1, 5, 203, 40), (1, 5, 203, 40), (1, 5, 203, 40), is_causal=1),
        Case("Attention", (2, 6, 1, 72), (2, 2, 1013, 72), (2, 2, 1013, 72)),
    ],
    "pooling": [
        pool("MaxPool", IMAGE, [3, 3], 2),
        pool("MaxPool", (1, 67, 23, 29), [13, 13], 1),
        pool("MaxPool", (1, 48, 57, 59), [5, 5], 1),
        pool("MaxPool", PHOTO, [2, 2], 2),
        pool("MaxPool", (3, 41, 4001), [5], 3),
        pool("MaxPool", (1, 19, 61, 67), [3, 3], 2, outputs=2),
        pool("AveragePool", IMAGE, [7, 7], 3),
        pool("AveragePool", (1, 11, 17, 35, 37), [3, 3, 3], 2),
        pool("LpPool", (1, 19, 61, 67), [3, 3], 2),
        Case("GlobalAveragePool", (5, 1283, 7, 7)),
        Case("GlobalMaxPool", IMAGE),
    ],
    "normalisation": [
        Case("LayerNormalization", (397, 771), weights(771), weights(771)),
        Case("LayerNormalization", (30011, 7), weights(7), weights(7)),
        Case("RMSNormalization", (3, 100003), weights(100003)),
        Case("InstanceNormalization", IMAGE, weights(37), weights(37)),
        Case("GroupNormalization", (2, 42, 45, 47), weights(42), weights(42), num_groups=7),
        Case("BatchNormalization", IMAGE, *[positive(37)._replace(is_constant=True)] * 4),
        Case("LpNormalization", CUBE, axis=1),
        Case("LRN", (1, 37, 53, 59), size=5),
    ],
    "softmax": [
        *(Case("Softmax", CUBE, axis=axis) for axis in range(3)),
        Case("Softmax", (1, 151937)),
        Case("Softmax", (50021, 3)),
        Case("LogSoftmax", (211, 1009)),
        Case("LogSoftmax", PHOTO, axis=1),
    ],
    "reduction": [
        *(Case("ReduceSum", CUBE, axes) for axes in ([0], [1], [2], [0, 2], [0, 1, 2])),
        *(Case("ReduceMax", CUBE, [axis]) for axis in range(3)),
        Case("ReduceMean", (200003, 3), [0]),
        Case("ReduceMean", (200003, 3), [1]),
        Case("ReduceSum", (1009, 4099), [0]),
        Case("ReduceL2", IMAGE, [1]),
        Case("ReduceLogSumExp", (211, 1009), [1]),
        Case("ReduceMin", indices(1000, 509, 521), [1]),
    ],
    "arg-max": [
        *(Case("ArgMax", CUBE, axis=axis) for axis in range(3)),
        Case("ArgMax", (1, 151937), axis=1),
        Case("ArgMin", (50021, 5), axis=1),
        Case("Hardmax", (211, 1009)),
    ],
    "TopK": [
        Case("TopK", (1, 151937), [50], outputs=2),
        Case("TopK", (67, 1001), [5], outputs=2),
        Case("TopK", (1, 25201), [1000], outputs=2),
        Case("TopK", (4099, 61), [2], outputs=2),
        Case("TopK", (3, 2003), [2003], outputs=2),
        Case("TopK", (509, 521), [20], outputs=2, largest=0),
        Case("TopK", (301, 211), [7], outputs=2, axis=0),
    ],
    "running total": [
        *(Case("CumSum", CUBE, axis) for axis in range(3)),
        Case("CumSum", (500009,), 0),
        Case("CumSum", (30011, 5), 0, reverse=1),
        Case("CumSum", indices(2, 7, 4099), 1, exclusive=1),
    ],
    "transpose": [
        Case("Transpose", (1009, 1013)),
        Case("Transpose", IMAGE, perm=[0, 2, 3, 1]),
        Case("Transpose", PHOTO, perm=[0, 2, 3, 1]),
        Case("Transpose", pixels(1, 431, 577, 3), perm=[0, 3, 1, 2]),
        Case("Transpose", CUBE, perm=[1, 0, 2]),
        Case("Transpose", CUBE, perm=[2, 1, 0]),
        Case("DepthToSpace", (1, 27, 101, 103), blocksize=3, mode="CRD"),
        Case("SpaceToDepth", (1, 5, 202, 206), blocksize=2),
    ],
    "concat, split, slice, pad": [
        Case("Concat", IMAGE, (2, 5, 83, 101), axis=1),
        Case("Concat", (50021, 3), (50021, 1), (50021, 2), axis=1),
        Case("Split", CUBE, [100, 31], axis=2, outputs=2),
        Case("Split", (50021, 6), [4, 1, 1], axis=1, outputs=3),
        Case("Slice", IMAGE, [3, 5], [80, 96], [2, 3]),
        Case("Slice", CUBE, [-1, 1], [-999, 999], [1, 2], [-1, 2]),
        *(Case("Pad", IMAGE, [0, 0, 3, 2, 0, 0, 1, 5], mode=m) for m in ("constant", "reflect", "edge")),
        Case("Tile", (211, 7), [13, 29]),
        Case("Expand", (61, 1, 131), list(CUBE)),
        Case("Trilu", (7, 301, 301)),
    ],
    "gather": [
        Case("Gather", weights(5003, 301), indices(5003, 7, 143)),
        Case("Gather", (509, 1021), indices(1021, 333), axis=1),
        Case("Gather", (100003, 3), indices(100003, 70001)),
        Case("GatherElements", CUBE, indices(127, 61, 29, 131), axis=1),
        Case("GatherElements", (509, 1021), indices(1021, 509, 301), axis=1),
        Case("GatherND", CUBE, indices(61, 3001, 2)),
        Case("OneHot", indices(91, 5003), 91, np.float32([0, 1])),
        Case("ReverseSequence", CUBE, Random((127,), "int64", (1, 62))),
    ],
    "scatter": [
        Case("ScatterElements", (509, 1021), indices(1021, 509, 301), (509, 301), axis=1),
        Case("ScatterElements", (1009, 67), indices(1009, 5003, 67), (5003, 67), reduction="add"),
        Case("ScatterElements", (1009,), indices(1009, 200003), (200003,), reduction="max"),
        Case("ScatterND", (5003, 131), np.arange(5000, 0, -3)[:, None], (1667, 131)),
        Case("ScatterND", (701, 709), np.argwhere(np.tri(301)), (45451,), reduction="add"),
        Case("TensorScatter", (2, 5, 1013, 72), (2, 5, 3, 72), indices(1000, 2)),
        Case(
            "MaxUnpool",
            (1, 19, 61, 67),
            indices(19 * 122 * 134, 1, 19, 61, 67),
            kernel_shape=[2, 2],
            strides=[2, 2],
        ),
    ],
    "resize": [
        resize((1, 37, 41, 43), (82, 86), mode="nearest"),
        resize(PHOTO, (301, 811), mode="nearest"),
        resize((1, 21, 65, 67), (257, 259), mode="linear"),
        resize(PHOTO, (227, 229), mode="linear"),
        resize(PHOTO, (227, 229), mode="cubic"),
        resize(PHOTO, (113, 127), mode="linear", antialias=1),
        resize((1, 3, 13, 29, 31), (27, 59, 61), mode="linear"),
    ],
    "sampling": [
        Case("GridSample", PHOTO, Random((1, 211, 223, 2), between=(-1.1, 1.1))),
        Case("GridSample", (2, 37, 41, 43), Random((2, 53, 47, 2), between=(-1, 1)), mode="nearest"),
        Case("GridSample", (1, 37, 41, 43), Random((1, 53, 47, 2), between=(-1, 1)), mode="cubic"),
        Case(
            "RoiAlign",
            IMAGE,
            Random((53, 4), between=(0, 83)),
            indices(2, 53),
            output_height=7,
            output_width=7,
            sampling_ratio=2,
            opset=21,
        ),
        Case("DeformConv", (1, 19, 43, 45), weights(23, 19, 3, 3), (1, 18, 41, 43)),
    ],
    "recurrent": [
        recurrent("LSTM", 4, (53, 1, 83), 131),
        recurrent("LSTM", 4, (29, 7, 45), 99, ways=2),
        recurrent("GRU", 3, (211, 1, 13), 37),
        recurrent("GRU", 3, (19, 33, 131), 257),
        recurrent("RNN", 1, (101, 3, 29), 75),
    ],
    "Fourier": [
        Case("DFT", (37, 1024, 2)),
        Case("DFT", (1, 2048, 1), onesided=1),
        Case("DFT", (11, 331, 1)),
        Case("STFT", (1, 16001, 1), 160, weights(400)),
    ],
    "quantised": [
        Case("QuantizeLinear", IMAGE, STEP, MIDDLE),
        Case("DequantizeLinear", pixels(*IMAGE), STEP, MIDDLE),
        Case("DynamicQuantizeLinear", (397, 771), outputs=3),
        Case("MatMulInteger", pixels(211, 509), codes(509, 307), MIDDLE),
        Case("MatMulInteger", pixels(1, 1532), codes(1532, 1021), MIDDLE),
        Case("MatMulInteger", pixels(7, 53, 41), pixels(7, 41, 59), MIDDLE, MIDDLE),
        Case("QLinearMatMul", pixels(97, 331), STEP, MIDDLE, codes(331, 203), STEP, ZERO, WIDE_STEP, MIDDLE),
        Case("ConvInteger", pixels(1, 19, 53, 59), codes(23, 19, 3, 3), MIDDLE),
        *(
            Case("QLinearConv", pixels(*x), STEP, MIDDLE, codes(*w), STEP, ZERO, WIDE_STEP, MIDDLE, group=n)
            for x, w, n in (
                ((1, 37, 53, 59), (43, 37, 3, 3), 1),
                (PHOTO, (13, 3, 5, 5), 1),
                (IMAGE, (37, 1, 3, 3), 37),
            )
        ),
    ],
    "arithmetic": [
        Case("Add", IMAGE, IMAGE),
        Case("Mul", IMAGE, (37, 1, 1)),
        Case("Sub", (431, 577, 3), (3,)),
        Case("Div", (100003, 5), positive(100003, 1)),
        Case("Max", (61, 1, 131), (127, 1)),
        Case("Where", Random((127, 131), "bool", (0, 2)), CUBE, (1,)),
        Case("Less", CUBE, (131,)),
        Case("Div", indices(10**6, 211, 1009), Random((1009,), "int64", (1, 99))),
        Case("Mod", IMAGE, positive(101), fmod=1),
        Case("Cast", IMAGE, to=TensorProto.FLOAT16),
        Case("Cast", pixels(*PHOTO), to=TensorProto.FLOAT),
        Case("Add", Random(IMAGE, "float16"), Random(IMAGE, "float16")),
    ],
    "functions": [
        *(Case(op, (211, 1009)) for op in ("Exp", "Sigmoid", "Tanh", "Gelu", "Elu", "Softplus", "Mish")),
        *(Case(op, (211, 1009)) for op in ("Sin", "Cos", "Tan", "Atan", "Sinh", "Asinh", "Round")),
        *(Case(op, positive(211, 1009)) for op in ("Log", "Sqrt")),
        Case("Asin", Random((211, 1009), between=(-1, 1))),
        Case("Pow", positive(211, 1009), 2.2),
    ],
    "tiny": [
        Case("Relu", (7,)),
        Case("MatMul", (3, 11), weights(11, 5)),
        Case("Softmax", (3, 13)),
        Case("TopK", (1, 91), [3], outputs=2),
        conv((1, 3, 9, 7), (5, 3, 3, 3)),
    ],
}
