"""The driver's functions and conversions, as kernels call them, on vectors whose components differ wildly.

Set CLINFER_EVERY_WIDTH=1 to check a new driver. The default is the width that its kernels mostly use.
"""

import itertools
import math
import os

import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

import clinfer
from tests.opencl.harness import prepare, run, with_target

COUNT = 1 << 13
INTEGERS = [np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "iu"]
ANGLES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
FUNCTIONS = {
    **{name.title(): getattr(np, name) for name in ("exp", "log", "sqrt", "floor", "ceil", "abs", *ANGLES)},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ANGLES},
    "Round": np.rint,
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Softplus": lambda x: np.logaddexp(x, 0),
}
OF_TWO = {"Pow": np.power, "Mod": np.fmod, "Div": np.divide}


@pytest.fixture(params=[1, 2, 4, 8, 16] if os.environ.get("CLINFER_EVERY_WIDTH") else [None])
def at_width(backend, request):
    return with_target(backend, vector_width=request.param or backend.target.hardware.vector_width)


def mixed_floats(dtype, seed):
    """Corner cases, any bit pattern, and magnitudes from tiny to huge, side by side."""
    random, limits = np.random.default_rng(seed), np.finfo(dtype)
    corners = [0, 0, 0.5, 1, 1.5, 2, 360, 725, 1e-3, 1.7e9, math.pi, math.pi / 2, 88.5, 710.2, np.inf, np.nan]
    corners += [limits.max, limits.tiny, limits.tiny / 8, limits.smallest_subnormal, 1 + limits.eps]
    patterns = np.frombuffer(random.bytes(COUNT * limits.dtype.itemsize), dtype)
    with np.errstate(all="ignore"):
        pools = [
            random.choice(corners, COUNT),
            np.where(np.isnan(patterns), np.nan, patterns),
            10 ** random.uniform(-8, 20, COUNT),
            random.uniform(0, 4, COUNT),
            random.integers(0, 300, COUNT),
        ]
        return (np.choose(random.integers(0, 5, COUNT), pools) * random.choice([1, -1], COUNT)).astype(dtype)


def mixed_integers(dtype, seed):
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    corners = np.array([0, 1, 2, 31, limits.min, limits.max, limits.max - 1, -1 if limits.min else 3], dtype)
    anything = np.frombuffer(random.bytes(COUNT * dtype.itemsize), dtype)
    return np.where(random.random(COUNT) < 0.5, random.choice(corners, COUNT), anything)


def results(backend, feeds, build, **options):
    if any(x.dtype == np.float64 for x in feeds.values()) and not backend.target.hardware.has_float64:
        pytest.skip("the device has no float64")
    graph = clinfer.Graph(opset=21)
    outputs = build(graph, *(graph.input(name, x.shape, x.dtype) for name, x in feeds.items()))
    with prepare(backend, graph.to_onnx(outputs), **options) as executable:
        return run(executable, feeds)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_of_floats(at_width, dtype):
    a, b = mixed_floats(dtype, 1), mixed_floats(dtype, 2)

    def build(g, x, y):
        pairs = {op: g.op(op, x, y, **({"fmod": 1} if op == "Mod" else {})) for op in OF_TWO}
        return {op: g.op(op, x) for op in FUNCTIONS} | pairs

    found, limits = results(at_width, {"a": a, "b": b}, build), np.finfo(dtype)
    for op, function in (FUNCTIONS | OF_TWO).items():
        args = (a, b) if op in OF_TWO else (a,)
        with np.errstate(all="ignore"):
            exact = function(*(x.astype(np.longdouble) for x in args)).astype(dtype)
            # OpenCL lets a device take a subnormal float32 for zero.
            flushed = function(*(np.where(abs(x) < limits.tiny, x * 0, x) for x in args)).astype(dtype)
            close = [
                np.isclose(found[op], y, 16 * limits.eps, 2 * limits.tiny, True) for y in (exact, flushed)
            ]
        wrong = ~(close[0] | close[1])
        assert not wrong.any(), f"{op} of {[x[wrong][:3] for x in args]} gave {found[op][wrong][:3]}"


def test_a_sine_keeps_its_digits_at_the_floats_nearest_to_its_zeros(backend):
    turns = np.arange(1, 1 << 20) * (math.pi / 2)
    x = np.concatenate([turns, [16367173 * 2.0**72]]).astype(np.float32)
    found = results(backend, {"x": x}, lambda g, x: {op: g.op(op, x) for op in ("Sin", "Cos", "Tan")})
    for op, y in found.items():
        np.testing.assert_allclose(y, FUNCTIONS[op](x.astype(float)), rtol=5e-7)


@pytest.mark.parametrize("fusion", [True, False])
def test_integer_arithmetic_wraps(at_width, fusion):
    dtypes = INTEGERS if fusion else INTEGERS[4:5]
    feeds = {f"{name}{t}": mixed_integers(t, seed) for t in dtypes for seed, name in enumerate("ab")}

    def build(g, *inputs):
        outputs = {}
        for t, a, b in zip(dtypes, inputs[::2], inputs[1::2], strict=True):
            outputs[f"grows{t}"] = g.op("Greater", g.op("Add", a, t.type(1)), a)
            outputs[f"undone{t}"] = g.op("Div", g.op("Mul", a, t.type(31)), t.type(31))
            outputs[f"square{t}"] = g.op("Div", g.op("Mul", a, a), t.type(2))
            outputs[f"below{t}"] = g.op("Less", g.op("Sub", a, b), t.type(0))
            outputs[f"absolute{t}"] = g.op("Less", g.op("Abs", a), t.type(0))
            outputs[f"rest{t}"] = g.op("Mod", a, b, fmod=1)
        return outputs

    found = results(at_width, feeds, build, fusion=fusion)
    for t in dtypes:
        a, b = feeds[f"a{t}"], feeds[f"b{t}"]
        with np.errstate(all="ignore"):
            expected = {
                "grows": a + 1 > a,
                "undone": (a * 31 - np.fmod(a * 31, 31)) // 31,
                "square": (a * a - np.fmod(a * a, 2)) // 2,
                "below": a - b < 0,
                "absolute": abs(a) < 0,
                "rest": np.fmod(a, b),
            }
        for name, array in expected.items():
            np.testing.assert_array_equal(found[f"{name}{t}"], array, err_msg=f"{name} {t}", strict=True)


def as_x86_converts(x, dtype):
    """Through the narrowest signed register that holds the type; its least value means "out of range"."""
    bits = 32 if dtype.itemsize < 4 or dtype == np.int32 else 64
    limit = 2**64 if dtype == np.uint64 else 2 ** (bits - 1)
    whole = [int(v) if -(2 ** (bits - 1)) <= v < limit else -(2 ** (bits - 1)) for v in x.tolist()]
    return np.array([v % 2**64 for v in whole], np.uint64).astype(dtype)


@pytest.mark.parametrize("source", ["f2", "f4", "f8", "i8", "u8", "i4", "i1"])
def test_conversions(at_width, source):
    source = np.dtype(source)
    x = mixed_floats(source, 3) if source.kind == "f" else mixed_integers(source, 3)
    if source == np.float64:  # just past a tie between two float16s, and a tie once it is a float32
        x[:2] = 1 + 2.0**-11 + 2.0**-40, -(1 + 3 * 2.0**-11 - 2.0**-40)
    floats = ["f2", "f4", *(["f8"] if at_width.target.hardware.has_float64 else [])]
    targets = [t for t in itertools.chain(INTEGERS, map(np.dtype, floats)) if t != source]
    found = results(
        at_width,
        {"x": x},
        lambda g, x: {t.name: g.op("Cast", x, to=np_dtype_to_tensor_dtype(t)) for t in targets},
    )
    for t in targets:
        with np.errstate(all="ignore"):
            expected = as_x86_converts(x, t) if source.kind == "f" and t.kind != "f" else x.astype(t)
        is_normal = ~(abs(x) < np.finfo("f4").tiny) if t.kind == source.kind == "f" else slice(None)
        np.testing.assert_array_equal(found[t.name][is_normal], expected[is_normal], err_msg=t.name)


def test_quantising_nan_gives_the_least_code(at_width):
    x = np.resize(np.float32([np.nan, np.inf, -np.inf, 3]), 35)
    found = results(
        at_width, {"x": x}, lambda g, x: {"y": g.op("QuantizeLinear", x, np.float32(1), np.int8(0))}
    )
    np.testing.assert_array_equal(found["y"], np.resize([-128, 127, -128, 3], 35))


def test_activations_at_reduced_precision(at_width):
    x = mixed_floats(np.float32, 4)
    x = x[np.isfinite(x)][: COUNT // 2]
    found = results(
        at_width,
        {"x": x},
        lambda g, x: (
            {"sigmoid": g.op("Sigmoid", x)} | {k: g.op("Gelu", x, approximate=k) for k in ("none", "tanh")}
        ),
        precision="fp16",
    )
    x = x.astype(float)
    gelu = x / 2 * (1 + FUNCTIONS["Erf"](x / math.sqrt(2)))
    for name, expected in {"sigmoid": (1 + np.tanh(x / 2)) / 2, "none": gelu, "tanh": gelu}.items():
        np.testing.assert_allclose(found[name], expected, rtol=2e-3, atol=2e-3, err_msg=name)
