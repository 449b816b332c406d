"""What a TFLite file holds besides single operators: kinds of weights, subgraphs, and damage."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given, settings
from hypothesis import strategies as st

from clinfer.errors import Error, InvalidModelError, ResourceExhaustedError, UnsupportedError
from clinfer.tensor_info import Quantization, TensorInfo
from clinfer_server.formats import read_model
from clinfer_server.passes import simplify
from tests.formats.tflite_models import Model, T, assert_matches_litert, options, run_translated, single

random = np.random.default_rng(0)
IMAGE = random.standard_normal((1, 5, 5, 2)).astype(np.float32)
FILTERS = random.integers(-127, 128, (3, 3, 3, 2), np.int8)
SCALES = np.float32([0.01, 0.02, 0.005])
CONVOLUTION = options("Conv2D", strideH=1, strideW=1)


def quantized_model():
    model = Model()
    image = T(np.zeros((1, 5, 5, 2), np.int8), fed=True, scale=0.5, zero_point=-3, open_axes=(0,))
    inputs = [image, T(FILTERS, scale=SCALES), T(np.int32([1, 2, 3]), scale=SCALES / 2)]
    result = {"dtype": np.int8, "scale": 0.25, "zero_point": 7}
    [features] = model.add("CONV_2D", inputs, [T(shape=(1, 5, 5, 3), open_axes=(0,), **result)], CONVOLUTION)
    bounds = [T(np.int32(each)) for each in ([0, 1], [0, 3], [1, 1])]
    model.add("STRIDED_SLICE", [features, *bounds], [T(**result)], options("StridedSlice", endMask=1))
    return model


def test_ends_keep_their_names_layout_types_and_scales_and_weights_stay_8_bit():
    graph = simplify(read_model(quantized_model().serialize()))
    assert [graph.tensors[name] for name in (*graph.inputs, *graph.outputs)] == [
        TensorInfo("t0", np.dtype(np.int8), (None, 5, 5, 2), Quantization((0.5,), (-3,))),
        TensorInfo("t7", np.dtype(np.int8), (None, 2, 5, 3), Quantization((0.25,), (7,))),
    ]
    [conv] = (node for node in graph.nodes if node.op == "Conv")
    weights = graph.constants[graph.producers[conv.inputs[1]].inputs[0]]
    np.testing.assert_array_equal(weights, FILTERS.transpose(0, 3, 1, 2), strict=True)


def test_dynamic_range_weights_give_what_their_real_values_give():
    def convolution(filters):
        return single("CONV_2D", [T(IMAGE, fed=True), filters, T(np.float32([1, 2, 3]))], [T()], CONVOLUTION)

    model = convolution(T(FILTERS, scale=SCALES))
    real = convolution(T(FILTERS * SCALES.reshape(3, 1, 1, 1)))
    np.testing.assert_allclose(run_translated(model)[0], run_translated(real)[0], atol=1e-5)
    # LiteRT rounds the activations to 8 bits as well.
    assert_matches_litert(model, tolerance=0.1)


def test_float16_weights_and_padding_leave_one_convolution():
    model = Model()
    pads = T(np.int32([[0, 0], [1, 0], [2, 1], [0, 0]]))
    [padded] = model.add("PAD", [T(IMAGE, fed=True), pads], [T(shape=(1, 6, 8, 2))])
    [filters] = model.add("DEQUANTIZE", [T(FILTERS / np.float16(64))], [T(shape=FILTERS.shape)])
    model.add("CONV_2D", [padded, filters, T(np.float32([1, 2, 3]))], [T()], CONVOLUTION)
    assert_matches_litert(model)
    assert [node.op for node in simplify(read_model(model.serialize())).nodes] == [
        "Transpose",
        "Conv",
        "Transpose",
    ]


def sparse_model(block):
    dense = random.standard_normal((4, 6)).astype(np.float32)
    blocks = dense.reshape(4 // block[0], block[0], 6 // block[1], block[1]).transpose(0, 2, 1, 3)
    kept = random.random(blocks.shape[:2]) < 0.5
    levels = [schema.DimensionMetadataT(denseSize=size) for size in blocks.shape]
    levels[1].format = schema.DimensionType.SPARSE_CSR
    levels[1].arraySegmentsType = schema.SparseIndexVector.Int32Vector
    levels[1].arraySegments = schema.Int32VectorT([0, *np.cumsum(kept.sum(1)).tolist()])
    levels[1].arrayIndicesType = schema.SparseIndexVector.Uint8Vector
    levels[1].arrayIndices = schema.Uint8VectorT(np.nonzero(kept)[1].tolist())
    layout = ([0, 1], None, levels[:2]) if block == (1, 1) else ([0, 1, 2, 3], [0, 1], levels)
    stored = T(blocks[kept], shape=(4, 6), sparsity=schema.SparsityParametersT(*layout))
    model = Model()
    [weights] = model.add("DENSIFY", [stored], [T(shape=(4, 6))])
    model.add("ADD", [T(dense, fed=True), weights], [T()], options("Add"))
    return model


@pytest.mark.parametrize("block", [(1, 1), (1, 3), (2, 2)])
def test_sparse_weights(block):
    assert_matches_litert(sparse_model(block))


def vector():
    return T(np.float32([1, -2]), fed=True)


@pytest.mark.parametrize("condition", [False, True])
def test_if(condition):
    branches = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    model = single("IF", [T([condition], fed=True), vector()], [T(shape=(2,))], branches)
    for code in ("ABS", "NEG"):
        model.start_subgraph()
        model.add(code, [vector()], [T(shape=(2,))])
    assert_matches_litert(model)


def loop_model(start):
    def state():
        return [T(np.int32(start), fed=True), vector()]

    results = [T(dtype=np.int32), T(shape=(2,))]
    model = single("WHILE", state(), results, options("While", condSubgraphIndex=1, bodySubgraphIndex=2))
    model.start_subgraph()
    count, _ = map(model.tensor, state())
    model.add("LESS", [count, T(np.int32(3))], [T(dtype=bool)])
    model.start_subgraph()
    count, values = map(model.tensor, state())
    counted = model.add("ADD", [count, T(np.int32(1))], results[:1], options("Add"))
    model.graph.outputs = counted + model.add("ADD", [values, values], results[1:], options("Add"))
    return model


@pytest.mark.parametrize("start", [0, 5])
def test_while(start):
    assert_matches_litert(loop_model(start))


def composite(subgraph):
    table = schema.StableHLOCompositeOptionsT("example", subgraph, [0])
    return single("STABLEHLO_COMPOSITE", [vector()], [T(shape=(2,))], table)


def test_a_composite_runs_its_decomposition():
    model = composite(1)
    model.start_subgraph()
    model.add("NEG", [vector()], [T(shape=(2,))])
    assert run_translated(model)[0].tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (single("edgetpu-custom-op", [vector()], [T()], b"0"), UnsupportedError, "compiled for the Edge TPU"),
        (single("FlexErf", [vector()], [T()], b"0"), UnsupportedError, "not supported: custom FlexErf"),
        (single("ABS", [T([1j], fed=True)], [T()]), UnsupportedError, "complex"),
        (single("ABS", [T(kind="VARIANT")], [T()]), UnsupportedError, "VARIANT"),
        (single("ABS", [0], [T()]), InvalidModelError, "cycle"),
        (single("CONV_2D", [vector()], [T()]), InvalidModelError, "CONV_2D that makes 't1' is malformed"),
        (single("ABS", [T(np.float32([1]), shape=(9,))], [T()]), InvalidModelError, "1 values for the shape"),
        (single("ABS", [T(shape=(1 << 30, 1 << 30), fed=True)], [T()]), ResourceExhaustedError, "limit"),
        (composite(0), ResourceExhaustedError, "deeper than the limit"),
    ],
)
def test_refusals(model, error, message):
    with pytest.raises(error, match=message):
        read_model(model.serialize())


def test_a_truncated_file():
    data = quantized_model().serialize()
    for size in range(8, len(data) - 8, 37):
        with pytest.raises(InvalidModelError, match="truncated"):
            read_model(data[:size])


SAMPLES = [model.serialize() for model in (quantized_model(), sparse_model((2, 2)), loop_model(0))]


@settings(max_examples=300)
@given(st.sampled_from(SAMPLES), st.lists(st.tuples(st.integers(8, 2000), st.integers(0, 255)), max_size=3))
def test_a_damaged_file_is_read_or_refused_with_our_own_error(sample, changes):
    data = bytearray(sample)
    for position, byte in changes:
        data[position % len(data)] = byte
    try:
        graph = simplify(read_model(bytes(data)))
    except Error:
        return
    assert all(name in graph.tensors for name in graph.outputs)
