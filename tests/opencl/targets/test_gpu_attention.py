"""Attention in plain OpenCL C: each form against separate kernels' results, and where it is chosen."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelLimits
from clinfer_server.backends.opencl.targets.gpu.family_methods import Methods
from tests.opencl.harness import as_device, assert_close, prepare, reference, run, with_target
from tests.opencl.targets.gpu_cases import methods, within
from tests.opencl.targets.nvidia_cases import attention, attention_inputs
from tests.opencl.targets.test_tensor_cores import each_variant


def fusing(portable, queries):
    """Its launches take so long that fusion always gains."""
    costs = portable.target.costs
    slow = {name: replace(getattr(costs, name), kernel_seconds=1) for name in ("float32", "float16")}
    target = replace(
        portable.target, costs=replace(costs, **slow), methods=Methods(attention_queries=queries)
    )
    return with_target(portable, target)


@pytest.mark.drivers
@pytest.mark.parametrize(("head", "per_item", "precision"), [(24, 4, "fp32"), (64, 2, "fp16")])
def test_any_lengths_and_masks(portable, head, per_item, precision):
    model, rng = attention(head), np.random.default_rng(head)
    with prepare(fusing(portable, per_item), model, precision=precision) as executable:
        for queries, keys in [(37, 70), *rng.integers((24, 48), (50, 100), (5, 2))]:
            feeds = attention_inputs(head, queries, keys)
            assert [each.split(",")[0] for each in methods(executable, feeds)] == ["attention"]
            assert_close(
                run(executable, feeds), reference(model)(feeds), 1e-5 if precision == "fp32" else 5e-3
            )


@pytest.mark.parametrize(("queries", "keys"), [(1, 3), (70, 32)])
def test_every_variant_with_fixed_sizes(portable, queries, keys):
    model, feeds = attention(32, queries=queries, keys=keys), attention_inputs(32, queries, keys)
    with prepare(fusing(portable, 4), model) as executable:
        assert methods(executable, feeds)[0].startswith("attention")
        for found in each_variant(executable, feeds, exact=True):
            assert_close(found, reference(model)(feeds), 1e-5)


@pytest.mark.parametrize("limits", [(256, 30000), (13, 1000), (3, 0)])
@pytest.mark.parametrize("zeroes_nan", [False, True])
def test_values_that_are_not_finite_go_where_they_do_without_fusion(portable, limits, zeroes_nan):
    model, limits = attention(24, zeroes_nan=zeroes_nan), KernelLimits(*limits)
    with prepare(fusing(portable, 4), model) as executable:
        run_limited, (kernel,) = within(executable, attention_inputs(24, 9, 53), limits)
        for name, value, row in itertools.product(
            ("q", "k", "v", "mask"), (np.nan, np.inf, -np.inf), (0, -1)
        ):
            feeds = attention_inputs(24, 9, 53)
            feeds[name][:, 0, row, 5] = value
            assert_close(run_limited(feeds), in_float64(feeds, zeroes_nan), 1e-5)
        assert kernel.grid.group_size <= limits.group_size
        assert kernel.local_bytes <= limits.local_memory
        assert ("barrier" in kernel.body) == (limits.local_memory > 0)


def in_float64(feeds, zeroes_nan):
    q, k, v, mask = (feeds[name].astype(np.float64) for name in ("q", "k", "v", "mask"))
    with np.errstate(invalid="ignore"):
        scores = np.einsum("bhqd,bhkd->bhqk", q, k) * q.shape[-1] ** -0.5 + mask
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        weights = np.nan_to_num(weights) if zeroes_nan else weights
        return {"y": np.einsum("bhqk,bhkd->bhqd", weights, v).astype(np.float32)}


@pytest.mark.parametrize(
    ("device", "queries", "options", "is_fused"),
    [
        ("intel-xe", 256, {}, True),
        ("intel-xe", 256, {"fusion": False}, False),
        ("intel-xe", 1, {}, False),
        ("mali-g52", 256, {}, False),
        (None, 256, {}, False),
    ],
)
def test_it_is_fused_only_where_the_costs_favour_it(portable, device, queries, options, is_fused):
    feeds = attention_inputs(64, queries, 2048)
    with prepare(as_device(portable, device) if device else portable, attention(64), **options) as executable:
        assert methods(executable, feeds)[0].startswith("attention") == is_fused
