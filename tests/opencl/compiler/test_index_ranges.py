"""Positions and sizes that pass 32 bits on the way to a result."""

import numpy as np
import pytest

from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.protocol import HostTensor, NodeRefusedError
from tests.onnx_text import parse
from tests.opencl import random_graphs
from tests.opencl.harness import noise, prepare, reference, run


def shuffles(shape, count, between="Identity"):
    steps = (
        f"t{i} = Transpose<perm=[0,3,1,2]>(x{i}); u{i} = {between}(t{i}); x{i + 1} = Reshape(u{i}, s)"
        for i in range(count)
    )
    text = f"g (float[{shape}] x0) => (float[{shape}] x{count}) {{ s = Shape(x0); {' '.join(steps)} }}"
    return parse(text).SerializeToString()


def assert_right(backend, model, *shapes):
    with prepare(backend, model) as executable:
        for shape in shapes:
            feeds = {"x0": noise(*shape)}
            np.testing.assert_equal(run(executable, feeds), reference(model)(feeds))


@pytest.mark.parametrize("between", ["Identity", "Neg"])
def test_a_long_chain_of_views_on_a_small_shape_and_then_a_large_one(backend, between):
    assert_right(backend, shuffles("n,16,h,w", 9, between), (1, 16, 5, 7), (1, 16, 301, 299))


@pytest.mark.parametrize("shape", ["n,16,h,w", "1,16,301,299"])
def test_a_chain_that_is_left_whole_is_computed_in_64_bits(backend, shape, monkeypatch):
    monkeypatch.setattr(ix, "is_cheap", lambda size: True)
    model, x = shuffles(shape, 3), noise(1, 16, 301, 299)
    with prepare(backend, model) as executable:
        scheduled = executable.schedule([x], exact=False)  # here, since a compile worker has no patch
        plan = executable.instantiate(executable.build(scheduled, list(map(generate, scheduled.specs))), [x])
        np.testing.assert_equal(
            plan.run([HostTensor(x)], [None]).outputs[0], reference(model)({"x0": x})["x3"]
        )


@pytest.mark.parametrize("seed", [0, 1])
def test_random_chains_of_views(backend, seed):
    random_graphs.check(backend, seed, 10, random_graphs.ViewChain)


def test_arithmetic_on_open_sizes_is_as_wide_as_its_type(backend):
    model = parse(
        """g (float[n] x) => (int64[1] cube, float[n] y) {
            n = Shape(x); square = Mul(n, n); cube = Mul(square, n)
            size = Size(x); area = Mul(size, size); scale = Cast<to=1>(area); y = Mul(x, scale) }"""
    )
    with prepare(backend, model.SerializeToString()) as executable:
        for n in 5, 100_000:
            found = run(executable, {"x": np.ones(n, np.float32)})
            assert (found["cube"][0], found["y"][-1]) == (n**3, np.float32(n**2))


def test_padding_that_is_a_multiple_of_32_bits_away_is_still_padding(backend):
    model = parse(
        "g (float[n] x) => (float[m] y) { wide = Pad(x, pads); y = Slice(wide, start, end, axis, step) }",
        pads=[2**33, 2**33],
        start=[1],
        end=[2**62],
        axis=[0],
        step=[2**32],
    )
    with prepare(backend, model.SerializeToString()) as executable:
        np.testing.assert_array_equal(run(executable, {"x": np.float32([5, 6, 7])})["y"], [0, 0, 6, 0, 0])


def test_a_loop_that_32_bits_cannot_count_is_refused(backend):
    model = parse(
        """g (float[n] x) => (float[4096] y) {
            n = Shape(x); area = Mul(n, n); shape = Concat<axis=0>(rows, area); ones = Expand(one, shape)
            y = ReduceSum<keepdims=0>(ones, axis) }""",
        one=np.float32(1),
        rows=[4096],
        axis=[1],
    )
    with prepare(backend, model.SerializeToString()) as executable:
        assert (run(executable, {"x": noise(9)})["y"] == 81).all()
        with pytest.raises(NodeRefusedError, match="32 bits"):
            executable.plan([noise(70_000)])
