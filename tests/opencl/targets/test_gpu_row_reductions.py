"""A GPU's row reductions: by subgroups, by a tree in local memory, and by one work-item."""

import numpy as np
import pytest

import clinfer
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelLimits
from clinfer_server.backends.opencl.targets.gpu.features import SUBGROUPS
from tests.opencl.harness import as_device, assert_close, noise, prepare, run, with_target
from tests.opencl.targets.gpu_cases import methods, within


def reductions(shape):
    g = clinfer.Graph(opset=21)
    x = g.input("x", shape)
    return g.to_onnx({"softmax": g.softmax(x, axis=1), "least": g.op("ReduceMin", x, np.int64([1]))})


def in_numpy(x):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(1, keepdims=True))
        return {"softmax": powers / powers.sum(1, keepdims=True), "least": x.min(1, keepdims=True)}


def rows_with_outliers(rows, length):
    x = noise(rows, length) * 4
    x[1, -1], x[2, 0], x[3, length // 2], x[4] = np.nan, np.inf, -np.inf, -np.inf
    return x


@pytest.mark.drivers
@pytest.mark.parametrize("assumed", [2, 64])
def test_subgroups_are_right_whatever_size_was_assumed(portable, assumed):
    if SUBGROUPS not in portable.target.hardware.features:
        pytest.skip("the device has no subgroups")
    rng, backend = np.random.default_rng(assumed), with_target(portable, subgroup_size=assumed)
    with prepare(backend, reductions(("rows", "length"))) as executable:
        for rows, length in rng.integers((37, 4 * assumed), (70, 6 * assumed), (6, 2)):
            feeds = {"x": rows_with_outliers(rows, length)}
            assert set(methods(executable, feeds)) == {"rows, by subgroups"}
            assert_close(run(executable, feeds), in_numpy(feeds["x"]), 1e-6)


def test_without_local_memory_a_work_item_takes_a_row(portable):
    feeds = {"x": rows_with_outliers(7, 300)}
    with prepare(portable, reductions((7, 300))) as executable:
        run_limited, kernels = within(executable, feeds, KernelLimits(64, 0))
        assert not any("barrier" in kernel.body or "sub_group" in kernel.body for kernel in kernels)
        assert_close(run_limited(feeds), in_numpy(feeds["x"]), 1e-6)


@pytest.mark.parametrize(("rows", "is_shared"), [(16, True), (4096, False)])
def test_where_local_memory_is_not_real_only_few_rows_are_shared(portable, rows, is_shared):
    with prepare(as_device(portable, "mali-g610"), reductions((rows, 128))) as executable:
        for spec in executable.schedule([noise(rows, 128)], exact=True).specs:
            assert (generate(spec).local_bytes > 0) == is_shared
