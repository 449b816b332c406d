"""Winograd's method on a GPU: it keeps the CPU's guarantee, in each form, and is used only where it gains."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import clinfer
from clinfer_server.backends.opencl.compiler.ir.verified import VerifiedMap
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelLimits
from clinfer_server.backends.opencl.targets.gpu.family_methods import Methods
from tests.opencl.compiler.test_outliers import NOT_FINITE, TOLERANCES, check_outliers
from tests.opencl.harness import as_device, assert_close, noise, prepare, reference, run, with_target
from tests.opencl.targets.gpu_cases import methods, within

SHAPE = (2, 32, 22, 19)


def convolution(shape, weights):
    g = clinfer.Graph(opset=21)
    return g.to_onnx({"y": g.op("Conv", g.input("x", shape), weights, pads=[1] * 4)})


@pytest.fixture(scope="module")
def transforming(portable):
    """Its arithmetic is so slow that the method always gains."""
    costs = portable.target.costs
    costs = replace(costs, float32=replace(costs.float32, flops=1e9))
    return with_target(portable, replace(portable.target, costs=costs, methods=Methods(allows_winograd=True)))


@pytest.mark.drivers
def test_an_outlier_keeps_to_its_windows(transforming):
    weights = noise(48, 32, 3, 3) * np.float32([1, 0, 1])
    weights[7] = 0
    model = convolution(("n", 32, "h", "w"), weights)
    with prepare(transforming, model) as executable:
        assert "winograd 4x4 output" in methods(executable, {"x": noise(*SHAPE)})
        for scale in (1, 1e-30, 1e25):
            check_outliers(executable, model, SHAPE, (30, 3e3, -1e9), TOLERANCES["fp32"], scale=scale)
        for value, channel in itertools.product(NOT_FINITE, (5, slice(None))):
            x = noise(*SHAPE)
            x[0, channel, 21, 18] = x[1, channel, 9, 7] = value
            assert_close(run(executable, {"x": x}), reference(model)({"x": x}))


@pytest.mark.parametrize(("limits", "least_kept"), [((256, 30000), 0.99), ((3, 0), 0.1)])
def test_ordinary_tiles_are_kept_and_windows_of_zeros_give_zero(transforming, limits, least_kept):
    """A direct sum of whole numbers is exact, so results that are not whole show Winograd's method."""
    model, x = (
        convolution((1, 32, 24, 24), np.rint(noise(32, 32, 3, 3) * 100)),
        np.rint(noise(1, 32, 24, 24) * 100),
    )
    with prepare(transforming, model) as executable:
        run_limited, kernels = within(executable, {"x": x}, KernelLimits(*limits))
        assert ("barrier" in kernels[2].body) == (limits[1] > 0)
        found = run_limited({"x": x})
        assert_close(found, reference(model)({"x": x}))
        assert (found["y"] % 1 != 0).reshape(32, 6, 4, 6, 4).any(axis=(2, 4)).mean() > least_kept
        x[:, :, 10:], x[0, 3, 2, 9] = 0, np.nan
        found = run_limited({"x": x})
        assert_close(found, reference(model)({"x": x}))
        assert not found["y"][:, :, 11:].any()


@pytest.mark.parametrize(
    ("device", "filters", "options", "is_used"),
    [
        ("mali-g610", 128, {}, True),
        ("mali-g610", 128, {"winograd": False}, False),
        ("mali-g610", 128, {"precision": "fp16"}, False),
        ("mali-g610", 120, {}, False),
        ("amd-rdna2", 32, {}, False),
        (None, 128, {}, False),
    ],
)
def test_it_is_used_only_where_it_is_allowed_and_gains(portable, device, filters, options, is_used):
    x = noise(1, 128, 56, 56)
    model = convolution(x.shape, noise(filters, 128, 3, 3))
    with prepare(as_device(portable, device) if device else portable, model, **options) as executable:
        assert any("winograd" in method for method in methods(executable, {"x": x})) == is_used


def test_batch_slices_do_not_lose_the_check(transforming):
    x = noise(64, 32, 32, 32)
    costs = transforming.target.costs
    costs = replace(costs, float32=replace(costs.float32, bus_bytes=1e8))
    backend = with_target(transforming, replace(transforming.target, costs=costs), has_own_memory=True)
    g = clinfer.Graph(opset=21)
    y = g.conv(g.relu(g.conv(g.input("x", x.shape), noise(32, 32, 1, 1))), noise(32, 32, 3, 3), padding=1)
    with prepare(backend, g.to_onnx({"y": y})) as executable:
        scheduled = executable.schedule([x], exact=True)
        assert scheduled.slicing
        assert isinstance(scheduled.specs[-1].sketch.anchor, VerifiedMap)
