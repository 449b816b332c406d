"""One small model for each form of ONNX Runtime's fused operators, with the results that it should give."""

from dataclasses import dataclass, field

import numpy as np

from tests.opencl.harness import noise, reference
from tests.passes.fused_models import fused_model


@dataclass
class Case:
    """`plain` defines the results where ONNX Runtime has no kernel for a CPU, or rounds differently."""

    body: str
    feeds: dict
    constants: dict = field(default_factory=dict)
    outputs: str = "float y"
    plain: str = ""
    tolerance: float = 1e-5

    def model(self, opset=17):
        return fused_model(self.body, self.feeds, self.outputs, opset, **self.constants)

    def expected(self):
        model = fused_model(self.plain or self.body, self.feeds, self.outputs, 17, **self.constants)
        return reference(model)(self.feeds)


def codes(*shape, dtype=np.uint8, seed=0):
    """Within 7 bits, since ONNX Runtime's sums of larger ones saturate on some processors."""
    low = -60 if dtype == np.int8 else 0
    return np.random.default_rng([seed, *shape]).integers(low, low + 120, shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


ROWS = {"x": noise(2, 3, 8)}
ROW = {"g": noise(8), "b": noise(8, seed=1)}
IMAGE = {"x": noise(2, 4, 5, 6), "z": noise(2, 4, 5, 6, seed=1)}
LAST = {"x": noise(2, 5, 6, 4), "z": noise(2, 5, 6, 4, seed=1)}
FILTERS = {"w": noise(4, 4, 3, 3) / 4, "b": noise(4), "g": noise(4, seed=1)}
STEPS = {"s": np.float32(0.02), "t": np.float32(0.05), "o": np.uint8(50), "p": np.uint8(70)}
PADS, FIRST, END = "pads=[1,1,1,1]", "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
TOKENS = {
    "ids": np.array([[1, 5, 2], [0, 3, 9]], np.int32),
    "kinds": np.array([[0, 0, 1], [0, 1, 1]], np.int32),
    "mask": np.array([[1, 1, 1], [1, 1, 0]], np.int32),
}
TABLES = {"words": noise(10, 8), "places": noise(6, 8), "segments": noise(2, 8), **ROW}
GROUPS = {"into": ints(0, 2, -1), "one": np.ones(2, np.float32), "none": np.zeros(2, np.float32), **FILTERS}
GROUP_NORM = f"""f = {FIRST}(s); r = Reshape(f, into); n = InstanceNormalization(r, one, none);
    shape = Shape(f); m = Reshape(n, shape); e = {END}(m); k = Mul(e, g); u = Add(k, b);"""


def _convolution(activation, parameters=""):
    parameters = parameters and f", activation_params={parameters}"
    return Case(
        f'y = ms.FusedConv<{PADS}, activation="{activation}"{parameters}>(x, w, b, z)', IMAGE, FILTERS
    )


def _gemm(activation, **parameters):
    given = "".join(f", activation_{key}={value}" for key, value in parameters.items())
    body = f'y = ms.FusedGemm<transB=1, alpha=0.5, activation="{activation}"{given}>(x, w, b)'
    return Case(body, {"x": noise(3, 5)}, {"w": noise(8, 5), **ROW})


def _matmul(attributes, a, b, op="FusedMatMul"):
    return Case(f"y = ms.{op}<{attributes}>(a, b)", {"a": noise(*a), "b": noise(*b, seed=1)})


def _lstm(dtype, *scales):
    """ONNX Runtime also rounds the activations to 8 bits."""
    constants = {
        "w": codes(2, 8, 16, dtype=dtype),
        "r": codes(2, 4, 16, dtype=dtype),
        "b": noise(2, 32),
        "s": (np.abs(noise(2, *scales)) + 1) / 400,
        "o": np.full((2, *scales), 0 if dtype == np.int8 else 60, dtype),
    }
    body = """y, h, c = ms.DynamicQuantizeLSTM<hidden_size=4, direction="bidirectional">
        (x, w, r, b, "", "", "", "", s, o, s, o)"""
    return Case(body, ROWS, constants, "float y, float h, float c", tolerance=2e-2)


CASES = {
    "Gelu": Case("t = ms.Gelu(x); u = ms.BiasGelu(t, b); y = ms.FastGelu(u, g)", ROWS, ROW),
    "QuickGelu": Case("t = ms.QuickGelu(x); y = ms.QuickGelu<alpha=1.0>(t)", ROWS),
    "GemmFastGelu": Case(
        "y = ms.GemmFastGelu(x, w, b)",
        ROWS,
        {"w": noise(8, 8), **ROW},
        plain="t = MatMul(x, w); y = ms.FastGelu(t, b)",
    ),
    "BiasSplitGelu": Case(
        "y = ms.BiasSplitGelu(x, b)",
        ROWS,
        ROW,
        plain="t = Add(x, b); l, r = Split<axis=2>(t); u = ms.Gelu(r); y = Mul(l, u)",
    ),
    "BiasAdd": Case("y = ms.BiasAdd(x, b, x)", ROWS, ROW, plain="y = Sum(x, b, x)"),
    "BiasSoftmax": Case(
        "y = ms.BiasSoftmax<axis=2, is_inner_broadcast=1>(x, m)",
        {**ROWS, "m": noise(2, 1, 8)},
        plain="t = Add(x, m); y = Softmax(t)",
    ),
    "BiasSoftmax of two axes": Case(
        "y = ms.BiasSoftmax<is_inner_broadcast=0>(x, m)",
        {**ROWS, "m": noise(3, 8)},
        plain="t = Add(x, m); f = Flatten(t); p = Softmax(f); s = Shape(x); y = Reshape(p, s)",
    ),
    "SkipLayerNormalization": Case(
        'y, "", "", z = ms.SkipLayerNormalization<epsilon=0.1>(x, skip, g, b, b)',
        {**ROWS, "skip": noise(3, 8)},
        ROW,
        "float y, float z",
    ),
    "SkipSimplifiedLayerNormalization": Case(
        'y, "", "", z = ms.SkipSimplifiedLayerNormalization(x, x, g, b)', ROWS, ROW, "float y, float z"
    ),
    "SimplifiedLayerNormalization": Case(
        "y = SimplifiedLayerNormalization<axis=1>(x, g)", ROWS, {"g": noise(3, 8)}
    ),
    "LayerNormalization": Case(
        "y, mean, inverse = LayerNormalization(x, g, b)", ROWS, ROW, "float y, float mean, float inverse"
    ),
    "EmbedLayerNormalization": Case(
        "y, n, z = ms.EmbedLayerNormalization(ids, kinds, words, places, segments, g, b, mask)",
        TOKENS,
        TABLES,
        "float y, int32 n, float z",
    ),
    "EmbedLayerNormalization with positions": Case(
        'y, n = ms.EmbedLayerNormalization<epsilon=0.1>(ids, "", words, places, "", g, b, "", kinds)',
        TOKENS,
        TABLES,
        "float y, int32 n",
    ),
    "QEmbedLayerNormalization": Case(
        """y, n = ms.QEmbedLayerNormalization(ids, kinds, words, places, segments, g, b, mask,
            s, t, s, t, s, o, p, p, o, o)""",
        TOKENS,
        {name: codes(*table.shape, seed=len(name)) for name, table in TABLES.items()} | STEPS,
        "float y, int32 n",
    ),
    "GroupNorm": Case(
        "y = ms.GroupNorm<groups=2, activation=1>(x, g, b)",
        LAST,
        GROUPS,
        plain=f"s = Identity(x); {GROUP_NORM} y = ms.QuickGelu<alpha=1.0>(u)",
    ),
    "GroupNorm with channels first": Case(
        "y = ms.GroupNorm<groups=2, activation=0, channels_last=0>(x, g, b)",
        IMAGE,
        GROUPS,
        plain=f"s = {END}(x); {GROUP_NORM} y = {FIRST}(u)",
    ),
    "SkipGroupNorm": Case(
        "y, s = ms.SkipGroupNorm<groups=2, activation=0>(x, g, b, z, g)",
        LAST,
        GROUPS,
        "float y, float s",
        plain=f"s = Sum(x, z, g); {GROUP_NORM} y = Identity(u)",
    ),
    "SkipGroupNorm with a skip for each channel": Case(
        "y = ms.SkipGroupNorm<groups=2, activation=0>(x, g, b, z)",
        {**LAST, "z": noise(2, 4)},
        {**GROUPS, "axes": ints(1, 2)},
        plain=f"v = Unsqueeze(z, axes); s = Add(x, v); {GROUP_NORM} y = Identity(u)",
    ),
    **{f"FusedConv {name}": _convolution(name) for name in ("Relu", "Tanh", "Sigmoid")},
    "FusedConv LeakyRelu": _convolution("LeakyRelu", [0.3]),
    "FusedConv Clip": _convolution("Clip", [-0.5, 1.0]),
    "FusedConv HardSigmoid": _convolution("HardSigmoid", [0.3, 0.4]),
    "FusedConv HardSwish": Case(
        f'y = ms.FusedConv<{PADS}, activation="HardSwish">(x, w)',
        IMAGE,
        FILTERS,
        plain=f"t = Conv<{PADS}>(x, w); y = HardSwish(t)",
    ),
    **{f"FusedGemm {name}": _gemm(name) for name in ("Relu", "Tanh", "Softplus", "Softsign")},
    **{f"FusedGemm {name}": _gemm(name, alpha=0.3) for name in ("LeakyRelu", "Elu", "ThresholdedRelu")},
    **{
        f"FusedGemm {name}": _gemm(name, alpha=0.3, beta=0.6)
        for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")
    },
    "FusedGemm Selu": _gemm("Selu", alpha=0.3, gamma=0.6),
    "FusedMatMul": _matmul("alpha=0.25, transB=1", (2, 3, 4, 5), (3, 6, 5)),
    "FusedMatMul of a vector": _matmul("transA=1", (5,), (2, 5, 3)),
    "FusedMatMul transBatch": _matmul("transBatchA=1, transBatchB=1, transB=1", (4, 2, 3, 5), (6, 2, 3, 5)),
    "FusedMatMul transBatchA": _matmul("transBatchA=1, transA=1", (5, 2, 4), (2, 5, 3)),
    "TransposeMatMul": _matmul("transA=1", (2, 5, 4), (5, 3), "TransposeMatMul"),
    "NhwcConv": Case(
        f"y = ms.NhwcConv<{PADS}>(x, w, b)",
        LAST,
        {**FILTERS, "w": noise(4, 3, 3, 4)},
        plain=f"f = {FIRST}(x); v = {FIRST}(w); c = Conv<{PADS}>(f, v, b); y = {END}(c)",
    ),
    "NhwcFusedConv": Case(
        f'y = ms.NhwcFusedConv<{PADS}, activation="Relu">(x, w, b, z)',
        LAST,
        FILTERS,
        plain=f"f = {FIRST}(x); c = Conv<{PADS}>(f, w, b); e = {END}(c); s = Add(e, z); y = Relu(s)",
    ),
    "NhwcMaxPool": Case(
        f"y = ms.NhwcMaxPool<kernel_shape=[3,3], strides=[2,1], {PADS}>(x)",
        {"x": codes(2, 5, 6, 4)},
        outputs="uint8 y",
    ),
    "QLinearConv": Case(
        f"y = ms.QLinearConv<channels_last=1, {PADS}>(x, s, o, w, s, p, t, o)",
        {"x": codes(2, 5, 6, 4)},
        {"w": codes(3, 4, 3, 3), **STEPS},
        "uint8 y",
        tolerance=0.01,
    ),
    "QLinearAveragePool": Case(
        """u = ms.QLinearAveragePool<channels_last=1, kernel_shape=[3,3]>(x, t, o, s, p);
        y = ms.QLinearGlobalAveragePool<channels_last=1>(u, s, p, s, o)""",
        {"x": codes(2, 5, 6, 4)},
        STEPS,
        "uint8 u, uint8 y",
        tolerance=0.015,
    ),
    "QLinearWhere": Case(
        "y = ms.QLinearWhere(c, x, s, o, z, t, p, t, o)",
        {"c": noise(3, 1) > 0, "x": codes(3, 4), "z": codes(4)},
        STEPS,
        "uint8 y",
    ),
    "QLinearReduceMean": Case(
        "y = ms.QLinearReduceMean<axes=[1], keepdims=0>(x, t, o, s, p)",
        {"x": codes(2, 7)},
        STEPS,
        "uint8 y",
        "r = DequantizeLinear(x, t, o); m = ReduceMean<axes=[1], keepdims=0>(r); y = QuantizeLinear(m, s, p)",
    ),
    "DynamicQuantizeMatMul": Case(
        "y = ms.DynamicQuantizeMatMul(x, w, g, o, b)", ROWS, {"w": codes(8, 8), "o": codes(8), **ROW}
    ),
    "MatMulIntegerToFloat": Case(
        'y = ms.MatMulIntegerToFloat(x, w, s, g, o, "", b)',
        {"x": codes(2, 3, 8)},
        {"w": codes(8, 8, dtype=np.int8), **ROW, **STEPS},
    ),
    "MatMulInteger16": Case(
        "y = ms.MatMulInteger16(a, b)",
        {"a": codes(3, 4, dtype=np.int16) * 200, "b": -codes(4, 2, dtype=np.int16)},
        outputs="int32 y",
        tolerance=0,
    ),
    "DynamicQuantizeLSTM": _lstm(np.uint8),
    "DynamicQuantizeLSTM with a scale for each output": _lstm(np.int8, 16),
}
