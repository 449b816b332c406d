"""Operators that take or make positions."""

import numpy as np
import pytest

import clinfer
from tests.opencl.operators.bundle import reference

SIZES = ({"n": 3, "m": 37}, {"n": 5, "m": 70})


def test_gathers(bundle):
    model = bundle()
    x = model.input(("n", 11, "m"))
    model.add("Gather", x, model.input(("m", 2), "int32", (-11, 11)), axis=1)
    model.add("GatherElements", x, model.input(("n", 4, "m"), "int64", (-11, 11)), axis=1)
    model.add("GatherND", x, model.input(("m", 2), "int64", (-3, 3)))
    model.add("GatherND", x, model.input(("n", 6, 2), "int64", (-11, 11)), batch_dims=1)
    model.add("ReverseSequence", x, model.input(("n",), "int64", (1, 12)), batch_axis=0, time_axis=1)
    model.add("OneHot", model.input(("n", "m"), "int64", (-25, 25)), 19, np.array([2, 5], np.float32), axis=1)
    model.add("Trilu", x, model.input((), "int64", (-3, 3)), upper=0)
    model.add("Tile", model.input(("n", "m"), "bool", (0, 2)), [2, 3])
    model.check(*SIZES)


def test_scatters_and_cumulative_sums(bundle):
    model = bundle()
    x = model.input(("n", 11, "m"))
    indices, updates = model.input(("n", 20, "m"), "int64", (-11, 11)), model.input(("n", 20, "m"))
    for reduction in ("none", "add", "max"):
        model.add("Relu", model.add("ScatterElements", x * 2, indices, updates, axis=1, reduction=reduction))
    for reduction in ("none", "mul"):
        model.add(
            "ScatterND", x, model.input((9, 2), "int64", (-3, 3)), model.input((9, "m")), reduction=reduction
        )
    model.add("CumSum", x, 1, exclusive=1, reverse=1)
    model.add("CumSum", model.input(("n", "m"), "int64", (-(2**40), 2**40)), -1)
    model.check(*SIZES)


def test_top_k_of_long_rows_with_ties(bundle):
    model = bundle()
    logits = model.input(("n", "vocabulary"), then=lambda values: values.round(1))
    model.add("TopK", logits, [50], outputs=2)
    model.add("ArgMax", logits, axis=1)
    model.add("ArgMin", logits, axis=1, select_last_index=1, keepdims=0)
    model.add("TopK", model.input((300, "n"), "int64", (-50, 50)), [3], outputs=2, axis=0, largest=0)
    model.check({"n": 2, "vocabulary": 50257}, {"n": 3, "vocabulary": 32003})


def test_top_k_of_special_values(bundle):
    model = bundle()
    row = np.full(200, -np.inf, np.float32)
    row[[3, 70, 150, 151, 199]] = [-0.0, np.nan, 0.0, np.inf, np.nan]
    x = model.input((200,), then=lambda _: row)
    model.add("TopK", x, [7], outputs=2)
    model.add("ArgMax", x)
    values, indices, best = model.load().run(model.feeds()).values()
    assert indices.tolist() == [70, 199, 151, 3, 150, 0, 1]
    np.testing.assert_array_equal(values, row[indices])
    assert best.tolist() == [70]


def test_an_index_out_of_range_fails_its_request_alone(bundle):
    model = bundle(24)
    x = model.input((4, 4))

    def index(*shape):
        return model.input(shape, "int64", (0, 2))

    model.add("Gather", x, index(33))
    model.add("GatherElements", x, index(4, 4))
    model.add("GatherND", x, index(5, 2))
    model.add("ScatterElements", x, index(4, 4), x, reduction="add")
    model.add("ScatterND", x, index(4, 1), x, reduction="add")
    model.add("ReverseSequence", x, index(4))
    model.add("TensorScatter", model.input((2, 4, 3)), model.input((2, 2, 3)), index(2))
    model.add("MaxUnpool", model.input((1, 1, 2)), index(1, 1, 2), kernel_shape=[2], strides=[2])
    model.add("RoiAlign", model.input((2, 1, 4, 4)), model.input((3, 4)), index(3), sampling_ratio=1)
    network, feeds = model.load(), model.feeds()
    before = network.run(feeds)
    for name in (name for name, values in feeds.items() if values.dtype == np.int64):
        for wrong in (5, -5, 2**32, -(2**63)):
            spoiled = feeds[name].copy()
            spoiled.flat[-1] = wrong
            with pytest.raises(clinfer.InvalidArgumentError, match="out of range"):
                network.run(feeds | {name: spoiled})
    np.testing.assert_equal(dict(network.run(feeds)), dict(before))


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        ("GatherElements", [(2, 3), (2, 4)], "do not fit"),
        ("GatherND", [(2, 3), (2, 3)], "tuples of 3"),
        ("ScatterElements", [(2, 3), (2, 3), (2, 2)], "updates must have the shape"),
        ("ScatterND", [(2, 3), (2, 1), (2, 2)], "updates must have the shape"),
    ],
)
def test_shapes_that_would_read_outside_are_refused(bundle, op, shapes, message):
    model = bundle()
    types = ["float32", "int64", "float32"][: len(shapes)]
    model.add(op, *(model.input((None, None), dtype) for dtype in types))
    feeds = {f"input{i}": np.zeros(*kind) for i, kind in enumerate(zip(shapes, types, strict=True))}
    with pytest.raises(clinfer.InvalidArgumentError, match=message):
        model.load().run(feeds)


def test_empty_tensors(bundle):
    model = bundle()
    x, none = model.input((3, 4)), model.input((0, 4), "int64", (0, 1))
    model.add("GatherElements", x, none)
    model.add("ScatterElements", x, none, model.input((0, 4)))
    model.add("TopK", none, [2], outputs=2)
    model.add("CumSum", none, 0)
    model.add("Pad", none, [1, 0, 1, 0], 3)
    model.add("Tile", none, [2, 2])
    model.check(oracle=reference)


def test_a_shape_may_pass_through_scatters_and_cumulative_sums(bundle):
    model = bundle()
    graph, x = model.graph, model.input(("n", 6, "m"))
    shape = graph.op("Shape", x)
    model.add("Reshape", x, graph.op("ScatterND", shape, [[1], [0]], [-1, 1]))
    model.add("ConstantOfShape", graph.op("CumSum", shape, 0))
    longer = graph.op("Concat", shape, model.input(("rank",), "int64", (2, 3)), axis=0)
    model.add("ConstantOfShape", longer)
    model.check(*(sizes | {"rank": 2} for sizes in SIZES))
