"""Interpolated integers are rounded to the nearest, as in ONNX's evaluator. ONNX Runtime truncates them."""

from fractions import Fraction

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from clinfer_server import Runtime
from tests.onnx_text import parse

TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
MODES = (
    'mode="linear"',
    'mode="cubic"',
    'mode="linear", antialias=1',
    'mode="cubic", exclude_outside=1, coordinate_transformation_mode="align_corners"',
)


@pytest.fixture(scope="module")
def runtime():
    with Runtime(backends=["opencl"]) as opened:
        yield opened


def resizing(x, modes, *sizes, dtype=None):
    kind = dtype or x.dtype.name
    outputs = ", ".join(f"{kind}[?,?] y{n}" for n in range(len(modes)))
    nodes = " ".join(f'y{n} = Resize<{mode}>(x, "", "", s)' for n, mode in enumerate(modes))
    return parse(f"g ({kind}{list(x.shape)} x) => ({outputs}) {{ {nodes} }}", s=np.array(sizes))


@pytest.mark.parametrize("dtype", TYPES)
def test_results_are_the_nearest_integers_in_range(runtime, dtype):
    """The evaluator's cubic weights are float32, so larger values would differ."""
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(max(limits.min, -(2**15)), min(limits.max, 2**15), (7, 6), dtype)
    found = runtime.load_network(resizing(x, MODES, 4, 13).SerializeToString()).run({"x": x})
    exact = ReferenceEvaluator(resizing(x, MODES, 4, 13, dtype="double")).run(None, {"x": x.astype(float)})
    rounded = ReferenceEvaluator(resizing(x, MODES, 4, 13)).run(None, {"x": x})
    for y, real, expected in zip(found.values(), exact, rounded, strict=True):
        is_clear = abs(real % 1 - 0.5) > 0.05
        np.testing.assert_array_equal(y[is_clear], expected[is_clear], strict=True)
        assert abs(y - real.clip(limits.min, limits.max)).max() < 0.55


@pytest.mark.parametrize("dtype", TYPES[4:])
def test_wide_integers_keep_their_digits(runtime, dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (5, 7), dtype)
    x[0, :2], x[3], x[4] = (
        (limits.min, limits.max),
        limits.max - 1,
        limits.max - 1 - np.arange(7, dtype=dtype),
    )
    modes = (*MODES[:2], 'mode="linear", coordinate_transformation_mode="align_corners"')
    linear, cubic, corners = (
        runtime.load_network(resizing(x, modes, 15, 49).SerializeToString()).run({"x": x}).values()
    )
    for y in (linear, cubic):
        np.testing.assert_array_equal(y[1::3, 3::7], x)
        assert (y[10] == limits.max - 1).all()
    assert corners[-1].tolist() == [round(limits.max - 1 - Fraction(n, 8)) for n in range(49)]
    assert cubic[1, 0] == limits.min
