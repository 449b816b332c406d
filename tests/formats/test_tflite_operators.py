"""Each TFLite operator's translation against LiteRT."""

import struct
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from flatbuffers import flexbuffers

from clinfer_server.formats import read_model
from clinfer_server.formats.tflite.resources import RESOURCES
from clinfer_server.formats.tflite.translation import TRANSLATIONS
from tests.formats.tflite_models import (
    Model,
    T,
    assert_matches_litert,
    options,
    run_litert,
    run_translated,
    single,
)

random = np.random.default_rng(0)
SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4
F, INT, BOOL = [T()], [T(dtype=np.int32)], [T(dtype=bool)]


def w(*shape):
    return T(random.standard_normal(shape).astype(np.float32))


def fed(data, **keywords):
    return T(data, fed=True, **keywords)


def x(*shape, **keywords):
    return fed(3 * w(*shape).data, **keywords)


def positive(*shape):
    return fed(np.abs(w(*shape).data) + np.float32(0.1))


def flags(*shape):
    return fed(random.random(shape) < 0.5)


def i32(values, **keywords):
    return T(np.array(values, np.int32), **keywords)


def f32(values):
    return T(np.array(values, np.float32))


def q(*shape, dtype=np.int8, scale=0.05, fed=True, **keywords):
    lowest, highest = np.iinfo(dtype).min + 1, np.iinfo(dtype).max
    return T(random.integers(lowest, highest, shape, dtype), fed=fed, scale=scale, **keywords)


def quantized(scale, zero_point=0, dtype=np.int8):
    return [T(dtype=dtype, scale=scale, zero_point=zero_point)]


def window(table, padding=SAME, strides=(1, 1), **fields):
    return options(table, padding=padding, strideH=strides[0], strideW=strides[1], **fields)


def elementwise():
    for code in ("ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOG_SOFTMAX", "LOGISTIC", "NEG"):
        yield code, [x(3, 8)], F
    for code in ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "ROUND", "SIGN", "SIN", "SQUARE", "TANH"):
        yield code, [x(3, 8)], F
    for code in ("LOG", "RSQRT", "SQRT"):
        yield code, [positive(3, 8)], F
    for code in ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU"):
        yield code, [x(2, 3, 4), x(3, 1)], F
    for code in ("FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR"):
        yield code, [i32([7, -7, 7, -7, 6], fed=True), i32([2, 2, -2, -2, -3])], INT
    for code, activation in product(("ADD", "SUB", "MUL", "DIV"), (0, RELU, RELU_N1_TO_1, RELU6)):
        yield code, [x(2, 3, 4), x(4)], F, options(code.title(), fusedActivationFunction=activation)
    for code in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        yield code, [i32([1, 2, 3], fed=True), i32([2])], BOOL
    yield "LOGICAL_AND", [flags(9), flags(9)], BOOL
    yield "LOGICAL_OR", [flags(9), flags(9)], BOOL
    yield "LOGICAL_NOT", [flags(9)], BOOL
    yield "POW", [positive(3, 4), w(4)], F
    yield "ADD_N", [x(5), x(5), x(5)], F
    yield "SELECT", [flags(4), x(4, 4), x(4, 4)], F
    yield "SELECT_V2", [flags(4), x(4, 4), x(4, 1)], F
    yield "CAST", [x(7)], INT
    yield "LEAKY_RELU", [x(9)], F, options("LeakyRelu", alpha=0.3)
    for approximate in (False, True):
        yield "GELU", [x(20)], F, options("Gelu", approximate=approximate)


def reductions_and_matmuls():
    for code, keep in product(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), (False, True)):
        yield code, [x(2, 3, 4), i32([0, -1, 2])], F, options("Reducer", keepDims=keep)
    yield "SUM", [x(2, 3), i32(1)], F, options("Reducer")
    yield "SUM", [i32([[1, 2], [3, 4]]), i32(1)], INT, options("Reducer")
    yield "REDUCE_ANY", [flags(8, 2), i32([1])], BOOL, options("Reducer")
    yield "REDUCE_ALL", [flags(8, 2), i32([1])], BOOL, options("Reducer")
    yield "ARG_MAX", [x(3, 5), i32(1)], INT, options("ArgMax", outputType=2)
    yield "ARG_MIN", [x(3, 5), i32([0])], [T(dtype=np.int64)], options("ArgMin", outputType=4)
    yield "CUMSUM", [x(3, 5), i32(1)], F, options("Cumsum", exclusive=True, reverse=True)
    yield "TOPK_V2", [x(3, 7), i32(2)], F + INT
    yield "SOFTMAX", [x(2, 3, 5)], F, options("Softmax", beta=0.5)
    yield "L2_NORMALIZATION", [fed(np.float32([[3, 4], [0, 0]]))], F, options("L2Norm")
    yield (
        "FULLY_CONNECTED",
        [x(2, 6), w(4, 6), w(4)],
        F,
        options("FullyConnected", fusedActivationFunction=RELU),
    )
    yield "FULLY_CONNECTED", [x(2, 2, 3), x(4, 6), None], F, options("FullyConnected")
    yield "FULLY_CONNECTED", [x(2, 3, 6), w(4, 6), w(4)], F, options("FullyConnected", keepNumDims=True)
    for left, right in product((False, True), repeat=2):
        yield "BATCH_MATMUL", [x(2, 3, 3), w(1, 3, 3)], F, options("BatchMatMul", adjX=left, adjY=right)


def spatial():
    for padding, strides, open_axes in product((SAME, VALID), ((1, 1), (2, 3)), ((), (0, 1, 2))):
        image = x(2, 8, 7, 4, open_axes=open_axes)
        yield "CONV_2D", [image, w(5, 3, 2, 4), w(5)], F, window("Conv2D", padding, strides)
        yield (
            "DEPTHWISE_CONV_2D",
            [image, w(1, 2, 3, 8), w(8)],
            F,
            window("DepthwiseConv2D", padding, strides),
        )
        for code in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"):
            yield code, [image], F, window("Pool2D", padding, strides, filterHeight=3, filterWidth=4)
    for strides in ((1, 1), (2, 2)):
        dilated = window(
            "Conv2D", SAME, strides, dilationHFactor=2, dilationWFactor=3, fusedActivationFunction=RELU6
        )
        yield "CONV_2D", [x(1, 8, 9, 4), x(6, 3, 3, 2), w(6)], F, dilated
    yield "CONV_3D", [x(1, 5, 6, 7, 2), w(2, 3, 2, 2, 3), w(3)], F, window("Conv3D", SAME, (2, 1), strideD=2)
    for padding, kernel, stride, size in (
        *((SAME, 3, 2, 8), (SAME, 3, 2, 7), (SAME, 4, 2, 8), (SAME, 1, 2, 8), (SAME, 3, 1, 4)),
        *((VALID, 3, 2, 9), (VALID, 3, 2, 10), (VALID, 2, 3, 12)),
    ):
        inputs = [i32([1, size, size, 3]), w(3, kernel, kernel, 2), x(1, 4, 4, 2), w(3)]
        yield "TRANSPOSE_CONV", inputs, F, window("TransposeConv", padding, (stride, stride))
    inputs = [i32([1, 8, 8, 3], fed=True), w(3, 3, 3, 2), x(1, 4, 4, 2, open_axes=(1, 2))]
    yield (
        "TRANSPOSE_CONV",
        inputs,
        [T(shape=(1, 1, 1, 3), open_axes=(1, 2))],
        window("TransposeConv", SAME, (2, 2)),
    )
    for table, (corners, centres), size in product(
        ("ResizeBilinear", "ResizeNearestNeighbor"),
        ((0, 0), (1, 0), (0, 1)),
        ([8, 12], [7, 11], [2, 3], [1, 5]),
    ):
        code = "RESIZE_BILINEAR" if table == "ResizeBilinear" else "RESIZE_NEAREST_NEIGHBOR"
        settings = options(table, alignCorners=corners, halfPixelCenters=centres)
        yield code, [x(2, 4, 6, 3, open_axes=(0,)), i32(size)], F, settings
    yield "SPACE_TO_DEPTH", [x(1, 4, 6, 3)], F, options("SpaceToDepth", blockSize=2)
    yield "DEPTH_TO_SPACE", [x(1, 2, 3, 12)], F, options("DepthToSpace", blockSize=2)
    settings = options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.1, beta=0.6)
    yield "LOCAL_RESPONSE_NORMALIZATION", [x(1, 2, 2, 7)], F, settings
    yield "PAD", [x(1, 3, 4, 2), i32([[0, 0], [1, 2], [0, 1], [0, 3]])], F
    yield "PADV2", [x(3, 4), i32([[1, 0], [2, 1]], fed=True), f32(7)], F


def movement():
    yield "RESHAPE", [x(2, 6), i32([3, -1])], F
    yield "RESHAPE", [x(2, 6)], F, options("Reshape", newShape=[4, 3])
    yield "RESHAPE", [x(2, 6), i32([3, 4], fed=True)], F
    yield "SQUEEZE", [x(1, 3, 1)], F, options("Squeeze")
    yield "SQUEEZE", [x(1, 3, 1)], F, options("Squeeze", squeezeDims=[-1])
    yield "EXPAND_DIMS", [x(2, 3), i32(-1)], F
    yield "TRANSPOSE", [x(2, 3, 4), i32([2, 0, 1])], F
    yield "CONCATENATION", [x(2, 3), w(2, 1)], F, options("Concatenation", axis=-1)
    yield "PACK", [x(2, 3), x(2, 3)], F, options("Pack", valuesCount=2, axis=-1)
    yield "UNPACK", [x(2, 3)], F * 3, options("Unpack", num=3, axis=-1)
    yield "SPLIT", [i32(1), x(2, 6)], F * 3, options("Split", numSplits=3)
    yield "SPLIT_V", [x(2, 6), i32([1, -1, 2]), i32(-1)], F * 3, options("SplitV", numSplits=3)
    yield "SLICE", [x(4, 5), i32([1, 2]), i32([2, -1])], F
    yield "SLICE", [x(4, 5), i32([1, 2], fed=True), i32([-1, 2], fed=True)], F
    for is_fed, (begin, end, steps, masks) in product(
        (False, True),
        (
            ([1, -1, 0], [3, 0, 9], [1, -2, 2], {}),
            ([1, 2, 3], [3, 4, 1], [1, -1, -1], {"beginMask": 3, "endMask": 6}),
            ([-1, 2], [0, 3], [1, 1], {"shrinkAxisMask": 3}),
            ([0, 0, 1], [0, 0, 2], [1, 1, 1], {"ellipsisMask": 1, "newAxisMask": 2, "shrinkAxisMask": 4}),
            ([0, 1, 0], [0, 3, 0], [1, 1, 1], {"ellipsisMask": 4, "newAxisMask": 1}),
        ),
    ):
        inputs = [x(4, 5, 6), i32(begin, fed=is_fed), i32(end, fed=is_fed), i32(steps)]
        yield "STRIDED_SLICE", inputs, F, options("StridedSlice", **masks)
    inputs = [x(4, 5, 6), i32([1, 1, 2]), i32([2, 3, 2]), i32([1, 1, 1])]
    yield "STRIDED_SLICE", inputs, F, options("StridedSlice", offset=True)
    yield "TILE", [x(2, 3), i32([2, 3])], F
    yield "BROADCAST_TO", [x(3, 1), i32([2, 3, 4])], F
    yield "REVERSE_V2", [x(2, 3, 4), i32([1])], F
    for mode in (0, 1):
        yield "MIRROR_PAD", [x(3, 4), i32([[2, 1], [0, 3]])], F, options("MirrorPad", mode=mode)
    for open_axes in ((), (0, 1, 2)):
        yield "SPACE_TO_BATCH_ND", [x(2, 5, 7, 3, open_axes=open_axes), i32([2, 3]), i32([[1, 0], [0, 2]])], F
        yield (
            "BATCH_TO_SPACE_ND",
            [x(12, 3, 2, 3, open_axes=open_axes), i32([2, 3]), i32([[1, 0], [0, 2]])],
            F,
        )
    yield "SPACE_TO_BATCH_ND", [x(1, 6, 3), i32([4]), i32([[1, 1]])], F
    yield "GATHER", [x(3, 4, 2), i32([[3, 0], [1, 1]], fed=True)], F, options("Gather", axis=1)
    yield "GATHER", [x(2, 4, 3), i32([[3, 0], [1, 2]], fed=True)], F, options("Gather", axis=1, batchDims=1)
    picks = i32([[[3, 0]], [[1, 2]]], fed=True)
    yield "GATHER", [x(2, 3, 4, 5), picks], F, options("Gather", axis=2, batchDims=-2)
    yield "GATHER_ND", [x(3, 4, 2), i32([[2, 0], [1, 3]], fed=True)], F
    yield "EMBEDDING_LOOKUP", [i32([2, 0], fed=True), w(3, 4)], F
    yield "SCATTER_ND", [i32([[2], [0], [2]], fed=True), x(3, 2), i32([4, 2])], F
    for axis in (-1, 1):
        yield (
            "ONE_HOT",
            [i32([[0, 2], [-1, 5]], fed=True), i32(3), f32(4), f32(-1)],
            F,
            options("OneHot", axis=axis),
        )
    yield "FILL", [i32([2, 3]), x()], F
    yield "ZEROS_LIKE", [x(2, 3)], F
    yield "RANGE", [i32(2, fed=True), i32(11), i32(3)], INT
    yield "RANK", [x(2, 3)], INT
    yield "SHAPE", [x(2, 3)], INT, options("Shape", outType=2)
    yield "WHERE", [flags(3, 4)], [T(dtype=np.int64)]


def quantization():
    scales = np.float32([0.01, 0.02, 0.005, 0.03])
    bias = i32(random.integers(-999, 999, 4), scale=scales * np.float32(0.05))
    image, output = q(1, 6, 6, 4, zero_point=-9), quantized(0.2, 5)
    filters = q(4, 3, 3, 4, scale=scales, fed=False)
    yield "CONV_2D", [image, filters, bias], output, window("Conv2D", fusedActivationFunction=RELU6)
    yield (
        "TRANSPOSE_CONV",
        [i32([1, 12, 12, 4]), filters, image, bias],
        output,
        window("TransposeConv", SAME, (2, 2)),
    )
    filters = q(1, 3, 3, 4, scale=scales, axis=3, fed=False)
    yield "DEPTHWISE_CONV_2D", [image, filters, bias], output, window("DepthwiseConv2D", depthMultiplier=1)
    for keep in (False, True):
        settings = options("FullyConnected", keepNumDims=keep)
        yield "FULLY_CONNECTED", [image, q(4, 4, scale=scales, fed=False), bias], output, settings
    unsigned = {"dtype": np.uint8, "zero_point": 120}
    inputs = [
        q(1, 5, 5, 2, **unsigned),
        q(3, 3, 3, 2, fed=False, **unsigned),
        i32([90, 0, -400], scale=0.0025),
    ]
    yield "CONV_2D", inputs, quantized(0.7, **unsigned), window("Conv2D")
    inputs = [q(9, **unsigned), q(4, scale=0.03, **unsigned)]
    yield "CONCATENATION", inputs, quantized(0.05, **unsigned), options("Concatenation")
    yield "ADD", [image, q(4, scale=0.1, fed=False)], output, options("Add", fusedActivationFunction=RELU)
    yield "MUL", [image, q(4)], output, options("Mul")
    yield "MUL", [q(9, dtype=np.int16, scale=1e-3)] * 2, quantized(0.03, 0, np.int16), options("Mul")
    yield "MEAN", [image, i32([1, 2])], quantized(0.02), options("Reducer")
    yield "SOFTMAX", [image], quantized(1 / 256, -128), options("Softmax", beta=1)
    yield "LOGISTIC", [image], quantized(1 / 256, -128)
    yield "HARD_SWISH", [image], output
    unchanged = quantized(0.05, -9)
    for code in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        yield code, [image], unchanged, window("Pool2D", filterHeight=3, filterWidth=3)
    yield "PAD", [image, i32([[0, 0], [1, 1], [2, 0], [0, 0]])], unchanged
    yield "RESHAPE", [image, i32([-1, 4])], unchanged
    yield "RESIZE_BILINEAR", [image, i32([12, 12])], unchanged, options("ResizeBilinear")
    yield "ARG_MAX", [image, i32(3)], INT, options("ArgMax", outputType=2)
    yield "QUANTIZE", [x(30)], unchanged
    yield "QUANTIZE", [image], quantized(0.05, 119, np.uint8)
    yield "DEQUANTIZE", [image], F
    yield "DEQUANTIZE", [fed(np.float16([1.5, -2]))], F
    yield "EMBEDDING_LOOKUP", [i32([2, 0], fed=True), q(3, 4, fed=False)], F
    packed = T(random.integers(0, 256, 8, np.uint8), shape=(4, 4), kind="INT4", scale=scales)
    yield "FULLY_CONNECTED", [image, packed, bias], quantized(0.02), options("FullyConnected")


def state(*shape):
    return T(shape=shape, is_variable=True)


def recurrent():
    for time_major in (False, True):
        sequence = x(5, 2, 3) if time_major else x(2, 5, 3)
        settings = options("SequenceRNN", timeMajor=time_major, fusedActivationFunction=TANH)
        yield "UNIDIRECTIONAL_SEQUENCE_RNN", [sequence, w(4, 3), w(4, 4), w(4), state(2, 4)], F, settings
    cell = [w(4, 3), w(4, 4), w(4), state(2, 4)]
    yield "UNIDIRECTIONAL_SEQUENCE_RNN", [x(2, 5, 3, open_axes=(0, 1)), *cell], F, options("SequenceRNN")
    for coupled, extras, time_major in product((False, True), repeat=3):
        size = 2 if extras else 4

        def gates(*shape, coupled=coupled):
            return [None if coupled else w(*shape), w(*shape), w(*shape), w(*shape)]

        inputs = [x(5, 2, 3) if time_major else x(2, 5, 3), *gates(4, 3), *gates(4, size)]
        inputs += [*(gates(4)[:3] if extras else [None] * 3), *gates(4)]
        inputs += [*([w(size, 4), w(size)] if extras else [None] * 2), state(2, size), state(2, 4)]
        inputs += gates(4) if extras else []
        clips = {"cellClip": 0.8, "projClip": 1.0 if extras else 0.0}
        settings = options(
            "UnidirectionalSequenceLSTM", timeMajor=time_major, fusedActivationFunction=TANH, **clips
        )
        yield "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, F, settings
    for merged in (False, True):
        fields = {"timeMajor": merged, "mergeOutputs": merged, "fusedActivationFunction": TANH}
        sequence, results = (x(5, 2, 3), F) if merged else (x(2, 5, 3), F * 2)
        cells = [each for _ in range(2) for each in (w(4, 3), w(4, 4), w(4), state(2, 4))]
        settings = options("BidirectionalSequenceRNN", **fields)
        yield "BIDIRECTIONAL_SEQUENCE_RNN", [sequence, *cells, *[None] * 3], results, settings
        shapes = [(4, 3)] * 4 + [(4, 4)] * 4 + [(4,)] * 7 + [None] * 2
        inputs = [sequence, *(shape and w(*shape) for shape in shapes * 2), *[state(2, 4)] * 4, *[None] * 9]
        settings = options("BidirectionalSequenceLSTM", cellClip=0.8, **fields)
        yield "BIDIRECTIONAL_SEQUENCE_LSTM", inputs, results, settings


def typed(dtype, values):
    return fed(np.array(values, dtype))


def numbers_and_bits():
    special = np.float32([0.0, -0.0, 1, -2, np.inf, -np.inf, 1e-30, 3e30, np.nan])
    yield "ATAN2", [fed(each.copy()) for each in np.meshgrid(special, special)], F
    yield "FAKE_QUANT", [x(40)], F, options("FakeQuant", min=-1.3, max=4.0, numBits=4)
    edges = options("Bucketize", boundaries=[-1.0, 0.0, 0.0, 2.5])
    yield "BUCKETIZE", [typed(np.float32, [[-2, -1, 0], [2.5, 9, np.nan]])], INT, edges
    yield "BUCKETIZE", [typed(np.int64, [-2, 0, 2, 3])], INT, edges
    for dtype in (np.int8, np.int32, np.uint32):
        limits = np.iinfo(dtype)
        values = typed(dtype, [[limits.min], [limits.min + 1], [limits.max], [77]])
        yield "RIGHT_SHIFT", [values, typed(dtype, [0, 3, limits.bits - 1, 40])], [T(dtype=dtype)]
    yield "RIGHT_SHIFT", [typed(np.int32, [-9, 9]), i32([-1])], INT
    yield "STABLEHLO_SHIFT_LEFT", [typed(np.int32, [-9, 9, 1 << 30]), i32([1, 0, 2])], INT
    for old, new, shape in (
        *((np.float32, np.int32, (3,)), (np.int32, np.uint32, (3,)), (np.float32, np.int16, (3,))),
        *((np.int64, np.uint8, (2,)), (np.int16, np.int64, (3, 4)), (np.uint8, np.float32, (2, 4))),
    ):
        yield "BITCAST", [typed(old, (40 * w(*shape).data).astype(int).astype(old))], [T(dtype=new)]
    for code in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"):
        yield f"STABLEHLO_{code}", [x(2, 3), x(2, 3)], F
    yield "STABLEHLO_AND", [flags(9), flags(9)], BOOL
    yield "STABLEHLO_AND", [typed(np.int32, [-3, 6]), i32([7, 3])], INT


def by_index():
    for code in ("SUM", "PROD", "MAX", "MIN"):
        yield f"UNSORTED_SEGMENT_{code}", [x(2, 2, 3), i32([[2, -1], [0, 2]], fed=True), i32(4)], F
    yield "UNSORTED_SEGMENT_MAX", [typed(np.int32, [4, -5, 6]), i32([1, -7, 1], fed=True), i32([2])], INT
    yield "SEGMENT_SUM", [x(4, 3), i32([0, 0, 1, 1], fed=True)], F
    yield "UNIQUE", [typed(np.float32, [4, 1, 4, -2, 1])], F + INT, options("Unique", idxOutType=2)
    for indices, shape, values in (([[0, 1], [2, 0]], [3, 2], x(2)), ([1, 3], [5], x()), (2, [3], x())):
        inputs = [i32(indices, fed=True), i32(shape), values, f32(-1)]
        yield "SPARSE_TO_DENSE", inputs, F, options("SparseToDense")
    yield "HASHTABLE_LOOKUP", [i32([7, 3, -2], fed=True), i32([-2, 5, 7]), w(3, 2)], [T(), T(dtype=np.uint8)]
    for combiner in range(3):
        inputs = [
            i32([1, 3, 0], fed=True),
            i32([[0, 0], [2, 0], [2, 1]]),
            i32([3, 2]),
            positive(3),
            w(4, 2, 2),
        ]
        yield "EMBEDDING_LOOKUP_SPARSE", inputs, F, options("EmbeddingLookupSparse", combiner=combiner)
    for open_axes in ((), (1, 2)):
        for shape in ((2, 3, 5), (2, 5, 3)):
            yield "MATRIX_SET_DIAG", [x(*shape, open_axes=open_axes), x(2, 3, open_axes=open_axes[:1])], F
        yield "MATRIX_DIAG", [x(2, 2, 3, open_axes=open_axes)], F
        for starts in ([0, 1, 2], [5, -3, 9]):
            yield (
                "DYNAMIC_UPDATE_SLICE",
                [x(2, 4, 5, open_axes=open_axes), x(2, 2, 3), i32(starts, fed=True)],
                F,
            )
    for batch, time in ((0, 1), (2, 0)):
        settings = options("ReverseSequence", batchDim=batch, seqDim=time)
        yield "REVERSE_SEQUENCE", [x(3, 4, 3), i32([2, 0, 3], fed=True)], F, settings
    yield "BROADCAST_ARGS", [i32([3, 1, 0], fed=True), i32([4, 1], fed=True)], INT


def windows_and_slices():
    for padding, sizes, dilation in ((SAME, [4, 6, 7], 1), (VALID, [4, 7, 9], 1), (SAME, [4, 6, 8], 2)):
        settings = window("Conv3D", padding, (2, 2), strideD=2, dilationHFactor=dilation)
        yield (
            "CONV_3D_TRANSPOSE",
            [i32([1, *sizes, 3]), w(2, 3, 3, 3, 2), x(1, 2, 3, 4, 2), w(3)],
            F,
            settings,
        )
    for open_axes in ((), (0, 1)):
        image = x(5, 6, open_axes=open_axes)
        yield "DILATE", [image, i32([1, 3]), f32(7)], F
        settings = options(
            "StablehloPad", edgePaddingLow=[2, -3], edgePaddingHigh=[-1, 1], interiorPadding=[0, 2]
        )
        yield "STABLEHLO_PAD", [image, f32(7)], F, settings
        for function in (1, 4):
            inputs = [image, f32(0.5), *(T(np.int64(each)) for each in ([2, 3], [2, 1], [1, 2]))]
            yield "REDUCE_WINDOW", inputs, F, options("ReduceWindow", reduceFunction=function)
    shape = {"windowDimensions": [2, 3], "windowStrides": [2, 1], "windowDilations": [1, 2]}
    settings = options(
        "StablehloReduceWindow", baseDilations=[2, 1], padding=[1, 0, -1, 2], bodySubgraphIndex=1, **shape
    )
    for body in ("STABLEHLO_ADD", "STABLEHLO_MAXIMUM"):
        yield "STABLEHLO_REDUCE_WINDOW", [x(5, 6), f32([0.5])], F, settings, body
    starts = i32([[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [0, 9]]], fed=True)
    for offsets in ([2, 3], [0, 2]):
        form = {"offsetDims": offsets, "collapsedSliceDims": [0], "startIndexMap": [1, 0]}
        settings = options("StablehloGather", indexVectorDim=2, sliceSizes=[1, 2, 2], **form)
        yield "STABLEHLO_GATHER", [x(3, 4, 2), starts], [T(shape=(2,) * 4, open_axes=range(4))], settings
    form = {"updateWindowDims": [2, 3], "insertedWindowDims": [0], "scatterDimsToOperandDims": [1, 0]}
    settings = options("StablehloScatter", indexVectorDim=2, updateComputationSubgraphIndex=1, **form)
    for body in ("STABLEHLO_ADD", "STABLEHLO_MINIMUM", ""):
        yield "STABLEHLO_SCATTER", [x(3, 4, 2), starts, x(2, 3, 2, 2)], F, settings, body


def suppression():
    corners = random.random((12, 2), np.float32)
    inputs = [fed(np.hstack([corners, corners + 0.6])), x(12), i32(8), f32(0.3), f32(-1)]
    yield "NON_MAX_SUPPRESSION_V4", inputs, INT * 2
    yield "NON_MAX_SUPPRESSION_V5", [*inputs, f32(0)], INT + F + INT


GROUPS = (elementwise, reductions_and_matmuls, spatial, movement, quantization, recurrent, suppression)
GROUPS += (numbers_and_bits, by_index, windows_and_slices)
CASES = [case for group in GROUPS for case in group()]


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_operator(case):
    assert_matches_litert(single(*case), tolerance=1e-4)


BY_INDEX = [*by_index(), *windows_and_slices()]


@pytest.mark.parametrize("case", BY_INDEX, ids=[case[0] for case in BY_INDEX])
def test_operator_with_constant_indices(case):
    code, inputs, *rest = case
    inputs = [replace(each, fed=False) if np.dtype(each.dtype).kind == "i" else each for each in inputs]
    assert_matches_litert(single(code, inputs, *rest), tolerance=1e-4)


def test_every_operator_has_a_test():
    tested_below = {"RFFT2D", "COMPLEX_ABS", "REAL", "IMAG", "DENSIFY", "IF", "WHILE", "STABLEHLO_COMPOSITE"}
    tested_below |= {*RESOURCES, "STABLEHLO_CASE", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"}
    tested_as_sequences = {"LSTM", "RNN", "SVDF"}
    untested = TRANSLATIONS.keys() - {case[0] for case in CASES} - tested_below - tested_as_sequences
    assert untested == {"custom Convolution2DTransposeBias", "custom TFLite_Detection_PostProcess"}


@pytest.mark.parametrize("part", ["COMPLEX_ABS", "REAL", "IMAG"])
@pytest.mark.parametrize(("frame", "lengths"), [((1, 12), (1, 16)), ((5, 10), (4, 8))])
def test_spectrum(part, frame, lengths):
    model = Model()
    shape = (3, lengths[0], lengths[1] // 2 + 1)
    [spectrum] = model.add("RFFT2D", [x(3, *frame), i32(lengths)], [T(dtype=np.complex64, shape=shape)])
    [flat] = model.add("RESHAPE", [spectrum, i32([3, -1])], [T(dtype=np.complex64)])
    model.add(part, [flat], F)
    assert_matches_litert(model, tolerance=1e-4)


@pytest.mark.parametrize(("padding", "kernel", "size"), [(1, 2, 8), (1, 3, 8), (2, 3, 9)])
def test_transposed_convolution_with_bias(padding, kernel, size):
    inputs, result = [x(1, 4, 4, 2), w(3, kernel, kernel, 2), w(3)], T(shape=(1, size, size, 3))
    model = single("Convolution2DTransposeBias", inputs, [result], struct.pack("<3i", padding, 2, 2))
    assert_matches_litert(model, delegate=True)


@pytest.mark.parametrize(("regular", "per_box"), [(False, 1), (False, 2), (True, 1)])
@pytest.mark.parametrize("threshold", [0.0, 0.96, 2.0])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_detection_post_process(regular, per_box, threshold, is_quantized):
    random = np.random.default_rng(1)
    settings = {
        "max_detections": 10,
        "max_classes_per_detection": per_box,
        "detections_per_class": 4,
        "use_regular_nms": regular,
        "nms_score_threshold": threshold,
        "nms_iou_threshold": 0.3,
        "num_classes": 3,
        "y_scale": 10.0,
        "x_scale": 9.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
    }
    stored = [random.integers(1, 256, shape, np.uint8) for shape in ((1, 40, 4), (1, 40, 4), (40, 4))]
    inputs = [
        T(data, fed=data.ndim == 3, scale=1 / 256)
        if is_quantized
        else T(data / np.float32(256), fed=data.ndim == 3)
        for data in stored
    ]
    model = single("TFLite_Detection_PostProcess", inputs, F * 4, bytes(flexbuffers.Dumps(settings)))
    ours, theirs = run_translated(model), run_litert(model)
    assert [each.shape for each in ours] == [each.shape for each in theirs]
    assert ours[3] == theirs[3]
    # LiteRT leaves the rows after the last detection as they were.
    found = int(theirs[3][0]) * per_box
    assert (found == 0) == (threshold > 1)
    for mine, expected in zip(ours[:3], theirs, strict=False):
        np.testing.assert_allclose(mine[0, :found], expected[0, :found], atol=1e-5)
        assert not mine[0, found:].any()


@pytest.mark.parametrize(
    ("code", "inputs", "result", "moments"),
    [
        ("RANDOM_UNIFORM", [i32([2, 20_000])], F, (0.5, 12**-0.5)),
        ("RANDOM_STANDARD_NORMAL", [i32([2, 20_000])], F, (0, 1)),
        ("MULTINOMIAL", [fed(np.log(np.float32([[1, 4]] * 2))), i32(20_000)], INT, (0.8, 0.4)),
    ],
)
def test_random_numbers_have_their_distribution(code, inputs, result, moments):
    model = single(code, inputs, result, options("Random"))
    [ours], [theirs] = run_translated(model), run_litert(model)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert (ours.mean(), ours.std()) == pytest.approx(moments, abs=0.05)  # ten standard errors


@pytest.mark.parametrize("index", [0, 1, 2, 3, -1])
def test_case(index):
    settings = options("StablehloCase", branchSubgraphIndices=[1, 2, 3])
    model = single("STABLEHLO_CASE", [i32(index, fed=True), x(3)], [T(shape=(3,))], settings)
    for code in ("NEG", "SQUARE", "SIN"):
        model.start_subgraph()
        model.add(code, [x(3)], [T(shape=(3,))])
    assert_matches_litert(model)


def with_resource(make, store, first_values):
    """A model that has made a resource and called its initialiser, and the resource's tensor."""
    model = Model()
    main = model.graph
    model.start_subgraph()
    model.add(store, [*model.add(*make), *first_values], [])
    model.graph = main
    model.add("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1))
    return model, model.add(*make)[0]


def test_a_variable_is_a_constant_unless_a_call_assigns_it():
    make = "VAR_HANDLE", [], [T(kind="RESOURCE")], options("VarHandle", container="", sharedName="weights")
    model, variable = with_resource(make, "ASSIGN_VARIABLE", [w(3)])
    [product] = model.add("MUL", [x(3), *model.add("READ_VARIABLE", [variable], [T(shape=(3,))])], F)
    assert_matches_litert(model)
    model.add("ASSIGN_VARIABLE", [variable, product], [])
    model.graph.outputs = [product]
    graph = read_model(model.serialize())
    assert (len(graph.inputs), len(graph.outputs)) == (2, 2)


@pytest.mark.parametrize("from_text", [True, False])
def test_a_hash_table(from_text):
    words, numbers = np.array(["é", "b", "é", "none"], object), np.int64([5, 6, 7, -1])
    keys, values = (words, numbers) if from_text else (numbers, words)
    settings = options("Hashtable", tableId=3, keyDtype=4 + from_text, valueDtype=5 - from_text)
    make = "HASHTABLE", [], [T(kind="RESOURCE", shape=(1,))], settings
    model, table = with_resource(make, "HASHTABLE_IMPORT", [T(keys[:3]), T(values[:3])])
    size = model.add("HASHTABLE_SIZE", [table], [T(dtype=np.int64)])
    model.add("HASHTABLE_FIND", [table, fed(keys.reshape(2, 2)), T(values[3:])], [T(dtype=values.dtype)])
    model.graph.outputs = model.graph.outputs + size
    for ours, theirs in zip(run_translated(model), run_litert(model), strict=True):
        assert (
            ours.tolist()
            == (theirs if theirs.dtype == np.int64 else np.char.decode(theirs.astype(bytes))).tolist()
        )


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    assert [code for code in TRANSLATIONS if f"`{code.removeprefix('custom ')}`" not in manual] == []
