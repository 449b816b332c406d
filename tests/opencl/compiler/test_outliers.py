"""A NaN, an infinity or a huge value reaches the outputs that depend on it, and no others."""

import itertools

import numpy as np
import pytest

import clinfer
from tests.opencl.harness import assert_close, is_cpu, noise, prepare, reference, run, with_target
from tests.opencl.targets.nvidia_cases import attention, attention_inputs
from tests.opencl.targets.test_cpu_kernels import cpu, methods  # noqa: F401
from tests.opencl.targets.test_tensor_cores import each_variant

NOT_FINITE = (np.nan, np.inf, -np.inf)
TOLERANCES = {"fp32": 5e-4, "fp16": 1e-2}


def planted(model, x, places, value):
    """The input with the value at those places; a linear model's float64 result, and its size by element.

    Each place's share is the value times the response to a one there, wherever that is not zero.
    """

    def respond(array):
        return {name: y.astype(np.float64) for name, y in model({"x": array}).items()}

    x, marks = x.copy(), np.zeros(x.shape, bool)
    marks[places], x[places] = True, 0
    results = respond(x)
    sizes = {name: np.full(y.shape, np.abs(y).max()) for name, y in results.items()}
    for position in np.flatnonzero(marks):
        impulse = np.zeros_like(x)
        impulse.flat[position] = 1
        for name, response in respond(impulse).items():
            with np.errstate(invalid="ignore"):
                results[name] += np.where(response == 0, 0, response * value)
                sizes[name] += np.where(response == 0, 0, abs(value) * np.abs(response).max())
    x[places] = value
    return x, results, sizes


def assert_each_close(found, expected, sizes, tolerance, label=""):
    for name, y in expected.items():
        is_finite, message = np.isfinite(y), f"{name}, {label}"
        np.testing.assert_array_equal(found[name][~is_finite], y[~is_finite], message)
        errors = np.abs(found[name][is_finite] - y[is_finite]) / sizes[name][is_finite]
        assert errors.max(initial=0) < tolerance, message


def check_outliers(executable, model, shape, values, tolerance, *, scale=1):
    """Each value goes in one channel and in all, of a corner and of a pixel at random."""
    rng, direct = np.random.default_rng(shape), reference(model)
    for value, is_everywhere, is_corner in itertools.product(values, (False, True), (False, True)):
        row, channel, *pixel = (int(rng.choice([0, n - 1]) if is_corner else rng.integers(n)) for n in shape)
        places = (row, slice(None) if is_everywhere else channel, *pixel)
        x, expected, sizes = planted(direct, noise(*shape) * np.float32(scale), places, value * scale)
        found = run(executable, {"x": x})
        assert_each_close(found, expected, sizes, tolerance, f"{value} at {places}")


def winograd_layers(shape):
    g = clinfer.Graph(opset=21)
    x = g.input("x", shape)
    turned = g.op("Transpose", x, perm=[0, 1, 3, 2])
    sparse = noise(40, 24, 3, 3, seed=1) * np.float32([1, 0, 1])
    sparse[7] = 0
    return g.to_onnx(
        {
            "3x3": g.op("Conv", x, noise(40, 24, 3, 3), pads=[1] * 4) * np.float32(2) / noise(1, 1, 1, 1),
            "zero taps": g.op("Conv", x, sparse, pads=[1] * 4),
            "5x5": g.op("Conv", x, noise(48, 24, 5, 5), pads=[4, 0, 0, 2]),
            "1x5": g.op("Conv", turned, noise(64, 24, 1, 5), strides=[2, 1]),
            "line": g.op("Conv", g.op("Reshape", x, np.int64([0, 0, -1])), noise(64, 24, 3), pads=[2, 0]),
        }
    )


@pytest.mark.parametrize(("width", "shape"), [(16, (2, 24, 22, 19)), (8, ("n", 24, "h", "w"))])
def test_winograd_keeps_an_outlier_to_its_windows(cpu, width, shape):  # noqa: F811
    model = winograd_layers(shape)
    with prepare(with_target(cpu, vector_width=width), model) as executable:
        used = set(methods(executable, {"x": noise(2, 24, 22, 19)}))
        assert {"winograd 4x4", "winograd 2x2", "winograd 1x4", "winograd 6"} <= used
        for scale in (1, 1e-30, 1e25):
            values = (30, 300, 3e3, 65535, -1e9)
            check_outliers(executable, model, (2, 24, 22, 19), values, TOLERANCES["fp32"], scale=scale)
        for value, channel in itertools.product(NOT_FINITE, (5, slice(None))):
            x = noise(2, 24, 22, 19)
            x[0, channel, 21, 18] = x[1, channel, 9, 7] = value
            assert_close(run(executable, {"x": x}), reference(model)({"x": x}))


@pytest.fixture(scope="module")
def tile_fused(cpu):  # noqa: F811
    """Each channel and each filter has a scale of its own, and its three kernels are tile-fused."""
    channels, filters = (10 ** np.linspace(-4, 4, n, dtype=np.float32)[:, None, None] for n in (32, 48))
    g = clinfer.Graph(opset=21)
    x = g.op("Transpose", g.input("x", (2, 40, 24, 32)), perm=[0, 3, 1, 2])
    y = g.op("Conv", x * channels, noise(48, 32, 3, 3) / channels * filters[..., None], pads=[1] * 4)
    model = g.to_onnx({"y": g.op("Neg", y) / filters})
    with prepare(with_target(cpu, compute_units=1), model) as executable:
        assert "winograd 4x4" in methods(executable, {"x": noise(2, 40, 24, 32)})
        yield executable, model


def test_tile_fused_winograd_keeps_an_outlier_to_its_windows(tile_fused):
    executable, model = tile_fused
    direct, clean = reference(model), run(executable, {"x": noise(2, 40, 24, 32)})["y"]
    for value, channel in itertools.product((*NOT_FINITE, 1e3, 1e7), (0, 31, slice(None))):
        x, expected, sizes = planted(direct, noise(2, 40, 24, 32), (0, 39, 11, channel), value)
        found = run(executable, {"x": x})
        assert_each_close(found, expected, sizes, TOLERANCES["fp32"], f"{value} in {channel}")
        np.testing.assert_array_equal(found["y"][1], clean[1])


def test_winograd_gives_zero_for_a_window_of_zeros(tile_fused):
    x = noise(2, 40, 24, 32)
    x[:, 10:31] = 0
    assert not run(tile_fused[0], {"x": x})["y"][:, :, 11:30].any()


def test_winograd_is_kept_for_ordinary_data_and_does_not_overflow(cpu):  # noqa: F811
    """A direct sum of whole numbers is exact, so results that are not whole show Winograd's method."""
    g = clinfer.Graph(opset=21)
    weights = np.rint(noise(32, 32, 3, 3) * 100)
    model = g.to_onnx({"y": g.op("Conv", g.input("x", (1, 32, 32, 32)), weights / 2**16, pads=[1] * 4)})
    with prepare(cpu, model) as executable:
        x = np.maximum(np.rint(noise(1, 32, 32, 32) * 100), 0)
        y = run(executable, {"x": x})["y"] * 2**16
        assert (y % 1 != 0).reshape(2, 16, 8, 4, 8, 4).any(axis=(1, 3, 5)).all()
        feeds = {"x": x * np.float32(5e35)}
        np.testing.assert_allclose(run(executable, feeds)["y"], reference(model)(feeds)["y"], atol=1e32)


def linear_operators(count):
    """Of an image, with every kind of padding in the kernels: of taps, groups, tiles and K."""
    g = clinfer.Graph(opset=21)
    x = g.input("x", (2, 18, 13, 21))
    colours = g.op("Slice", x, *np.int64([[0], [3], [1]]))
    grid = np.clip(noise(2, 9, 17, 2), -1.6, 1.6)
    boxes, images = np.float32([[-9, -9, 30, 30], [15, 8, 26, 19], [-2, -2, 5, 4]] * 2), np.arange(6) // 3
    bins = {"output_height": 5, "output_width": 3}
    results = {
        "wide first": g.op("Conv", colours, noise(10, 3, 7, 7), strides=[2, 2], pads=[3] * 4),
        "dense": g.op("Conv", x, noise(21, 18, 3, 2), dilations=[2, 1], pads=[1, 0, 2, 1]),
        "narrow groups": g.op("Conv", x, noise(12, 3, 3, 3), group=6, pads=[1] * 4),
        "wide groups": g.op("Conv", x, noise(22, 9, 1, 3), group=2),
        "phases": g.op("ConvTranspose", x, noise(18, 3, 3, 5), strides=[2, 3], pads=[1, 0, 0, 1]),
        "winograd phases": g.op("ConvTranspose", x, noise(18, 3, 9, 9), strides=[4, 4]),
        "taps": g.op("ConvTranspose", x, noise(18, 9, 3, 3), strides=[2, 2], output_padding=[1, 1]),
        "matmul": g.op("MatMul", x, noise(21, 37)),
        "pool": g.op("AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
        "mean": g.op("ReduceMean", x, np.int64([3])),
        "deformed": g.op("DeformConv", x, noise(5, 18, 2, 2), np.rint(noise(2, 8, 12, 20) * 4) / 2),
        "boxes": g.op("RoiAlign", x, boxes, images, sampling_ratio=2, **bins),
        "adaptive boxes": g.op("RoiAlign", x, boxes, images, **bins),
        "border": g.op("GridSample", x, grid, padding_mode="border"),
        **{mode: g.op("GridSample", x, grid, mode=mode) for mode in ("nearest", "linear")},
    }
    return g.to_onnx(dict(list(results.items())[:count]))


@pytest.mark.parametrize("precision", TOLERANCES)
def test_linear_operators_keep_an_outlier_to_what_depends_on_it(backend, precision):
    if is_cpu(backend) and precision == "fp16":
        pytest.skip("a CPU stores nothing as float16")
    is_emulated = backend.device.kind == "cpu" and precision == "fp16"
    model, huge = linear_operators(2 if is_emulated else None), 3e4 if precision == "fp16" else 1e30
    with prepare(backend, model, precision=precision) as executable:
        check_outliers(executable, model, (2, 18, 13, 21), (*NOT_FINITE, huge), TOLERANCES[precision])


@pytest.mark.parametrize("taps", [5, 7])
def test_every_tiling_of_a_wide_first_convolution_keeps_to_its_window(nvidia, taps):
    g = clinfer.Graph()
    g.output(
        "y", g.conv(g.input("x", (16, 3, 96, 96)), noise(64, 3, taps, taps), stride=2, padding=taps // 2)
    )
    places = (3, 1, 40, slice(5, None, 15))
    x, expected, sizes = planted(reference(g.to_onnx()), noise(16, 3, 96, 96), places, np.inf)
    with prepare(nvidia, g.to_onnx(), precision="fp16") as executable:
        for found in each_variant(executable, {"x": x}, exact=True):
            assert_each_close(found, expected, sizes, TOLERANCES["fp16"])


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(("queries", "keys"), [(21, 45), (3, 300)])
def test_attention_keeps_an_outlier_to_what_depends_on_it(native, precision, queries, keys):
    """A key of minus infinity only drops out, and an infinite value stays one."""
    with prepare(native, attention(24), precision=precision) as executable:
        for name, value in itertools.product("qkv", (*NOT_FINITE, 3e4 if precision == "fp16" else 1e30)):
            feeds = attention_inputs(24, queries, keys)
            feeds["q"] /= 3
            feeds[name][1, 2, -1, 5] = value
            q, k, v, mask = (feeds[each].astype(np.float64) for each in ("q", "k", "v", "mask"))
            with np.errstate(invalid="ignore"):
                scores = np.einsum("bhqd,bhkd->bhqk", q, k) * 24**-0.5 + mask
                weights = np.exp(scores - scores.max(-1, keepdims=True))
                weights /= weights.sum(-1, keepdims=True)
                y, size = (np.einsum("bhqk,bhkd->bhqd", weights, each) for each in (v, np.abs(v) + 1))
            found = run(executable, feeds)
            assert_each_close(found, {"y": y}, {"y": size}, TOLERANCES[precision], f"{value} in {name}")


@pytest.mark.parametrize("rows", [24, 4096])
def test_a_matmul_of_two_inputs_has_the_whole_range_of_float32(native, rows):
    """NVIDIA's tensor cores split each operand in two, and not both in the same way."""
    g = clinfer.Graph()
    model = g.to_onnx({"y": g.input("a", (rows, 136)) @ g.op("Transpose", g.input("b", (72, 136)))})
    greatest = np.finfo(np.float32).max
    with prepare(native, model) as executable:
        for scale in (1, 1e6, 1e-6, 1e30, 1e-30):
            a, b = noise(rows, 136) * np.float32(scale), noise(72, 136) / np.float32(scale)
            a[1, 7], a[2, 9], a[3, 0], b[4, 7], b[5, 135], b[6, 1] = NOT_FINITE * 2
            a[:, 20], b[:, 21] = a[:, 20] * 0 + 1e-10, b[:, 21] * 0 + 1e-10
            a[8, 21], b[9, 20], a[10, 135] = greatest, -greatest, 0
            with np.errstate(invalid="ignore"):
                y, size = (
                    np.einsum("ik,jk->ij", f(a), f(b), dtype=np.float64) for f in (np.positive, np.abs)
                )
            assert_each_close(
                run(executable, {"a": a, "b": b}), {"y": y}, {"y": size}, 2e-6, f"times {scale}"
            )
