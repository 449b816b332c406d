"""Zeros, empty tensors and computed shapes, where TFLite and ONNX differ. Each runs on every backend."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clinfer_server import Runtime
from tests.formats.tflite_models import T, assert_matches_litert, options, run_litert, single

LARGEST = np.finfo(np.float32).max


def x(*shape, dtype=np.float32):
    """An input whose sizes are all open."""
    data = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
    return T(data, fed=True, open_axes=tuple(range(len(shape))))


def i32(values, fed=False):
    return T(np.array(values, np.int32), fed=fed)


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as runtime:
        yield runtime


def run(runtime, model, backend, feeds=None):
    network = runtime.load_network(model.serialize(), name="edge", backends=[backend])
    names = [info.name for info in network.inputs]
    return list(network.run(dict(zip(names, feeds or model.feeds, strict=True))).values())


BLOCKS = [i32([2, 3]), i32([[1, 0], [0, 2]])]
CASES = [
    ("RESHAPE", [x(0, 4), i32([1, 0, 4], fed=True)], None, [np.zeros((1, 0, 4))]),
    ("RESHAPE", [x(2, 0), i32([0, 3], fed=True)], None, [np.zeros((0, 3))]),
    ("REDUCE_MAX", [x(0, 2), i32([0])], options("Reducer"), [[-LARGEST] * 2]),
    ("REDUCE_MIN", [x(0, 2), i32([0], fed=True)], options("Reducer"), [[LARGEST] * 2]),
    ("MEAN", [x(0, 2), i32([0])], options("Reducer"), [[np.nan] * 2]),
    ("MEAN", [x(2, 0), i32([1], fed=True)], options("Reducer"), [[np.nan] * 2]),
    ("MEAN", [x(2, 2), i32([0])], options("Reducer"), [[1, 2]]),
    ("SUM", [x(2), i32([])], options("Reducer"), [[0, 1]]),
    ("SLICE", [x(), i32([]), i32([])], None, [0]),
    ("PAD", [x(), i32(np.zeros((0, 2)))], None, [0]),
    ("SELECT", [T([True], fed=True), x(), x()], None, [0]),
    ("SPLIT_V", [x(3), i32([0, -1, 1], fed=True), i32(0)], options("SplitV", numSplits=3), [[], [0, 1], [2]]),
    ("STRIDED_SLICE", [x(1), i32([-2]), i32([0]), i32([-1])], options("StridedSlice", endMask=1), [[]]),
    ("SPACE_TO_BATCH_ND", [x(2, 5, 7, 0), *BLOCKS], None, [np.zeros((12, 3, 3, 0))]),
    ("BATCH_TO_SPACE_ND", [x(12, 3, 2, 0), *BLOCKS], None, [np.zeros((2, 5, 4, 0))]),
]


@pytest.mark.parametrize(("code", "inputs", "table", "expected"), CASES, ids=[case[0] for case in CASES])
def test_each_backend_gives_what_litert_does(runtime, code, inputs, table, expected):
    model = single(code, inputs, [T()] * len(expected), table)
    for results in (
        run_litert(model),
        *(run(runtime, model, each) for each in ("opencl", "cpu", "reference")),
    ):
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, np.float32(wanted), strict=True)


@pytest.mark.parametrize("backend", ["opencl", "cpu", "reference"])
@pytest.mark.parametrize(("dtype", "scale"), [(np.int32, None), (np.int8, 0.3)])
def test_the_mean_of_no_integers_is_stored_as_zero(runtime, backend, dtype, scale):
    nothing = T(np.zeros((0, 2), dtype), fed=True, scale=scale, zero_point=3, open_axes=(0,))
    model = single(
        "MEAN", [nothing, i32([0])], [T(dtype=dtype, scale=scale, zero_point=3)], options("Reducer")
    )
    assert run(runtime, model, backend)[0].tolist() == run_litert(model)[0].tolist() == [0, 0]


def test_a_size_of_zero_leaves_minus_one_the_rest(runtime):
    model = single("RESHAPE", [x(0, 4), i32([0, -1, 2], fed=True)], [T()])
    assert run(runtime, model, "opencl")[0].shape == run_litert(model)[0].shape == (0, 2, 2)


def test_an_8_bit_pool_of_an_open_size_runs_on_cpu(runtime):
    image = T(np.int8([[[[2], [4]]]]), fed=True, scale=0.5, open_axes=(0,))
    table = options("Pool2D", padding=1, strideH=1, strideW=1, filterHeight=1, filterWidth=2)
    model = single("AVERAGE_POOL_2D", [image], [T(dtype=np.int8, scale=0.5)], table)
    assert run(runtime, model, "cpu")[0].tolist() == [[[[3]]]]


def test_an_open_size_may_be_stored_as_zero(runtime):
    model = single("NEG", [x(0, 2)], [T()])
    assert run(runtime, model, "reference", [np.float32([[1, 2]])])[0].tolist() == [[-1, -2]]


@settings(max_examples=150)
@given(
    entries=st.lists(
        st.tuples(st.integers(1, 4), st.integers(-6, 6), st.integers(-6, 6), st.sampled_from([-2, -1, 1, 2])),
        min_size=1,
        max_size=3,
    ),
    masks=st.tuples(st.integers(0, 7), st.integers(0, 7)),
    fed=st.booleans(),
)
def test_strided_slices_past_either_end(entries, masks, fed):
    shape, begin, end, steps = zip(*entries, strict=True)
    table = options("StridedSlice", beginMask=masks[0], endMask=masks[1])
    assert_matches_litert(
        single("STRIDED_SLICE", [x(*shape), i32(begin, fed), i32(end, fed), i32(steps)], [T()], table)
    )


@pytest.mark.parametrize(("begin", "length", "step"), [(-1, 1, 1), (-3, 2, 1), (-1, -2, -1)])
def test_a_strided_slice_of_a_given_length(begin, length, step):
    inputs = [x(4), i32([begin]), i32([length]), i32([step])]
    assert_matches_litert(single("STRIDED_SLICE", inputs, [T()], options("StridedSlice", offset=True)))
