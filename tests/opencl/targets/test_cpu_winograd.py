"""Which tiles Winograd's method keeps, and which it sums directly."""

import numpy as np
import pytest

import clinfer
from tests.opencl.harness import assert_close, noise, prepare, reference, run
from tests.opencl.targets.test_cpu_kernels import cpu, methods  # noqa: F401


def convolution(weights, *, channels_last=False):
    g = clinfer.Graph(opset=21)
    x = g.input("x", (1, 32, 32, 32))
    x = g.op("Transpose", x, perm=[0, 3, 1, 2]) if channels_last else x
    return g.to_onnx({"y": g.op("Conv", x, weights, pads=[1] * 4)})


def test_filters_with_large_results_do_not_vouch_for_the_others(cpu):  # noqa: F811
    weights, x = noise(32, 32, 3, 3) / 17, noise(1, 32, 32, 32)
    weights[:, 0], weights[::8, 0], x[0, 0] = 0, 1, 1e5
    model, rng = convolution(weights), np.random.default_rng(0)
    with prepare(cpu, model) as executable:
        assert any("winograd 4x4" in method for method in methods(executable, {"x": x}))
        for value in (1e5, 1e6, 1e7) * 5:
            planted, (row, column) = x.copy(), rng.integers(1, 31, 2)
            planted[0, 3, row, column] = value
            error = np.abs(run(executable, {"x": planted})["y"] - reference(model)({"x": planted})["y"])
            error[:, ::8] = error[..., row - 1 : row + 2, column - 1 : column + 2] = 0
            assert error.max() < 2e-3


@pytest.mark.parametrize("channels_last", [False, True])
def test_windows_of_zeros_give_zero_and_their_tiles_are_kept(cpu, channels_last):  # noqa: F811
    """A direct sum of whole numbers is exact, so results that are not whole show Winograd's method."""
    model = convolution(np.rint(noise(32, 32, 3, 3) * 100), channels_last=channels_last)
    padded = np.rint(noise(1, 32, 32, 32) * 100)
    padded[:, :, 22:] = padded[..., 14:] = 0
    scattered = np.rint(noise(1, 32, 32, 32) * 100) * (noise(32, 32) > 1.7)
    lone = np.zeros_like(padded)
    lone[0, 31, 9, 20] = 77
    with prepare(cpu, model) as executable:
        for x in (padded, scattered, lone):
            feeds = {"x": np.ascontiguousarray(np.moveaxis(x, 1, 3)) if channels_last else x}
            found, expected = run(executable, feeds), reference(model)(feeds)
            assert_close(found, expected)
            is_zero = ~expected["y"].any(axis=1)
            assert not found["y"].any(axis=1)[is_zero].any()
            zeros = is_zero.reshape(8, 4, 8, 4)
            is_mixed = zeros.any(axis=(1, 3)) & ~zeros.all(axis=(1, 3))
            is_kept = (found["y"] % 1 != 0).reshape(32, 8, 4, 8, 4).any(axis=(0, 2, 4))
            assert is_kept[is_mixed].mean() > 0.7
