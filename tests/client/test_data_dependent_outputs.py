"""A binding gives an output whose shape depends on the data at whatever size, and shares the others."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx.reference import ReferenceEvaluator

import clinfer
from clinfer_server import Runtime
from clinfer_server.formats import read_model
from clinfer_server.graph.data_dependence import data_dependent_outputs
from tests import onnx_text

X = np.float32([3, 0, 1, 0, 0, 2])
SIZES = [[6, 1], [2, 3], [1, 6]]


def model(nodes, steering="int64 n", y="float[?] y"):
    """Beside the output `y` that the nodes make, it has `fixed`, which is -x."""
    text = f"g (float[N] x, {steering}) => ({y}, float[N] fixed) {{ fixed = Neg(x); {nodes} }}"
    constants = {"zero": np.int64(0), "one": np.int64(1), "axis": [0], "yes": True, "two": np.float32(2)}
    return onnx_text.parse(text, **constants)


def branches(then, otherwise):
    return f"""c = Greater(n, zero); y = If(c) <
        then_branch = t () => (float[?] a) {{ a = {then} }},
        else_branch = e () => (float[?] b) {{ b = {otherwise} }}>"""


def loop(step, iterations="n", on="Identity(go)"):
    return f"""y = Loop({iterations}, yes, x) <
        body = each (int64 i, bool go, float[?] a) => (bool on, float[?] b) {{ on = {on}; b = {step} }}>"""


ABOVE = "limit = Cast<to = 1>(n); above = Greater(x, limit);"
DEPENDENT = {
    "NonZero": (model(ABOVE + "y = NonZero(above)", y="int64[1, N] y"), [0, 2, 5]),
    "Compress, then more": (model(ABOVE + "kept = Compress(x, above); y = Relu(kept)"), [0, 2, 5]),
    "the size of a selection": (
        model(ABOVE + "at = NonZero(above); size = Shape(at); y = ConstantOfShape(size)", y="float[1, ?] y"),
        [0, 2],
    ),
    "Range": (model("y = Range(zero, n, one)", y="int64[?] y"), [1, 4, 0]),
    "TopK": (model("k = Unsqueeze(n, axis); y, at = TopK(x, k)"), [1, 3]),
    "Reshape": (model("y = Reshape(x, n)", "int64[2] n", "float[?, ?] y"), SIZES),
    "If": (model(branches("Neg(x)", "Concat<axis = 0>(x, x)")), [1, 0]),
    "Loop": (model(loop("Concat<axis = 0>(a, x)")), [1, 3, 0]),
    "a Loop's condition": (model(loop("Concat<axis = 0>(a, x)", '""', "Less(i, n)")), [1, 3]),
}
INDEPENDENT = {
    "a size from a shape": model("size = Shape(x); y = Expand(two, size)"),
    "a scatter to what was selected": model(
        ABOVE + "at = NonZero(above); rows = Transpose(at); old = GatherND(x, rows); new = Neg(old);"
        "y = ScatterND(x, rows, new)"
    ),
    "an If whose branches agree": model(branches("Neg(x)", "Relu(x)")),
}


def expected(proto, n):
    feeds = {"x": X, "n": np.int64(n)}
    return ReferenceEvaluator(proto).run(["y"], {k: np.asarray(v) for k, v in feeds.items()})[0]


@pytest.mark.parametrize("case", DEPENDENT)
def test_each_run_gives_its_own_size(client, case):
    proto, values = DEPENDENT[case]
    with client.load_network(proto.SerializeToString()).bind({"x": X.shape}) as io:
        assert list(io.output_imports) == ["fixed"]
        assert (list(io.outputs), io.outputs["y"].size) == (["y", "fixed"], 0)
        io.inputs["x"][...], view = X, io.outputs["fixed"]
        for n in values:
            io.inputs["n"][...] = n
            assert io.run() is io.outputs
            assert_array_equal(io.outputs["y"], expected(proto, n), strict=True)
            assert_array_equal(view, -X)


def test_an_output_whose_shape_is_given_is_shared(client):
    proto, _ = DEPENDENT["If"]
    net = client.load_network(proto.SerializeToString())
    with pytest.raises(clinfer.InvalidArgumentError, match=r"'fixed' has the shape \[6\], got \[5\]"):
        net.bind({"x": X.shape, "fixed": (5,)})
    with net.bind({"x": X.shape, "y": (12,), "fixed": X.shape}) as io:
        io.inputs["x"][...], view = X, io.outputs["y"]
        assert io.output_imports["y"].zero_copy
        io.run()
        assert_array_equal(view, np.tile(X, 2))
        io.inputs["n"][...] = 1
        with pytest.raises(clinfer.InvalidArgumentError, match="'y'"):
            io.run()


@pytest.mark.parametrize("case", INDEPENDENT)
def test_a_shape_that_follows_from_shapes_is_shared(client, case):
    proto = INDEPENDENT[case]
    with client.load_network(proto.SerializeToString()).bind({"x": X.shape}) as io:
        io.inputs["x"][...], view = X, io.outputs["y"]
        for n in (0, 2):
            io.inputs["n"][...] = n
            io.run()
            assert_array_equal(view, expected(proto, n), strict=True)


@pytest.mark.parametrize("transport", ["auto", "grpc", "in process"])
def test_futures_and_asyncio(server, transport):
    proto, values = DEPENDENT["NonZero"]

    async def main(blocking):
        net = await clinfer.aio.Client(blocking).load_network(proto.SerializeToString(), backends=["opencl"])
        with blocking.network(net.name).bind({"x": X.shape}) as other:
            async with net.bind({"x": X.shape}) as io:
                assert io.output_imports["fixed"].zero_copy
                for n in values:
                    for inputs in (io.inputs, other.inputs):
                        inputs["x"][...], inputs["n"][...] = X, n
                    for outputs in (await io.run(), io.outputs, other.submit().result(), other.outputs):
                        assert_array_equal(outputs["y"], expected(proto, n), strict=True)

    with Runtime() if transport == "in process" else server.connect(transport=transport) as blocking:
        asyncio.run(main(blocking))


def test_a_random_selection_depends_on_the_data():
    proto = model(
        "draw = RandomUniform<shape = [9]>(); big = Round(draw); y = NonZero(big)", y="int64[1, ?] y"
    )
    assert data_dependent_outputs(read_model(proto.SerializeToString())) == {"y"}


def test_a_value_that_reaches_a_shape_only_in_a_later_iteration():
    proto = model(
        """start = Shape(x); last, y = Loop(one, yes, start, x) <body = each (
            int64 i, bool go, int64[1] size, float[?] a) => (bool on, int64[1] next, float[?] b) {
            on = Identity(go); b = ConstantOfShape(size); next = Unsqueeze(n, axis) }>"""
    )
    assert data_dependent_outputs(read_model(proto.SerializeToString())) == {"y"}
