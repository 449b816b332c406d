"""A CPU's attention kernel: any lengths and masks, every vector width, and the keys that it skips."""

import itertools

import numpy as np
import pytest

from tests.opencl.harness import assert_close, is_cpu, prepare, reference, run, with_target
from tests.opencl.targets.gpu_cases import methods
from tests.opencl.targets.nvidia_cases import attention, attention_inputs
from tests.opencl.targets.test_gpu_attention import in_float64

LOWEST = np.finfo(np.float32).min


@pytest.fixture
def cpu(native):
    if not is_cpu(native):
        pytest.skip("the device is not a CPU")
    return native


def causal_inputs(head, queries, keys, masked):
    feeds = attention_inputs(head, queries, keys)
    feeds["mask"][:] = np.where(np.tri(queries, keys, dtype=bool), 0, masked)
    return feeds


def is_fused(executable, feeds):
    return any(method.startswith("attention") for method in methods(executable, feeds))


@pytest.mark.parametrize(("width", "head"), [(8, 48), (16, 32), (4, 16)])
def test_any_lengths_and_masks(cpu, width, head):
    model, rng = attention(head), np.random.default_rng(head)
    with prepare(with_target(cpu, vector_width=width), model) as executable:
        assert is_fused(executable, attention_inputs(head, 37, 70))
        for queries, keys in [(37, 70), (1, 2), (49, 128), (150, 129), *rng.integers(2, 300, (4, 2))]:
            causal = [causal_inputs(head, queries, keys, masked) for masked in (-np.inf, LOWEST, -2)]
            causal[1]["mask"][0, 0, -1] = LOWEST  # Such a row weighs all of its keys alike.
            for feeds in (attention_inputs(head, queries, keys), *causal):
                assert_close(run(executable, feeds), reference(model)(feeds), 1e-5)


@pytest.mark.parametrize(("queries", "keys"), [(7, 24), (101, 197)])
def test_fixed_sizes(cpu, queries, keys):
    model, feeds = attention(64, queries=queries, keys=keys), causal_inputs(64, queries, keys, -np.inf)
    with prepare(cpu, model) as executable:
        assert is_fused(executable, feeds)
        assert_close(run(executable, feeds), reference(model)(feeds), 1e-5)


@pytest.mark.parametrize("zeroes_nan", [False, True])
def test_values_that_are_not_finite_reach_the_result_from_behind_a_mask_too(cpu, zeroes_nan):
    cases = itertools.product((-np.inf, LOWEST), ("q", "k", "v", "mask"), (np.nan, np.inf, -np.inf), (0, -1))
    with prepare(cpu, attention(32, zeroes_nan=zeroes_nan)) as executable:
        for masked, name, value, row in cases:
            feeds = causal_inputs(32, 9, 150, masked)
            feeds[name][:, 0, row, -1] = value
            assert_close(run(executable, feeds), in_float64(feeds, zeroes_nan), 1e-5)


@pytest.mark.parametrize("switch", ["flash_attention", "fusion"])
def test_it_can_be_turned_off(cpu, switch):
    with prepare(cpu, attention(32), **{switch: False}) as executable:
        assert not is_fused(executable, attention_inputs(32, 37, 70))
