"""GroupQueryAttention on the device: what its lengths cost, and what invalid ones do."""

import numpy as np
import pytest

from clinfer import InvalidArgumentError
from clinfer_server.backends.opencl.compiler.ir import index as ix
from tests.opencl.harness import assert_close, is_cpu, prepare, reference, run
from tests.passes.attention_models import grouped_feeds, grouped_model

MODEL = grouped_model(grouped_feeds([9], 1, 8))


def template_for(executable, feeds):
    assert_close(run(executable, feeds), reference(MODEL)(feeds), 1e-5)
    return executable.plan([feeds[name] for name in executable.graph.inputs]).compiled


def test_one_template_takes_every_step_of_a_growing_or_a_preallocated_cache(backend):
    rng = np.random.default_rng(0)
    steps = [([length], 1, length - 1) for length in (9, 2, 3, 16, 17, 33, 90)]
    steps += [(rng.integers(1, 40, 3).tolist(), 1, 40) for _ in range(6)] + [([1], 1, 40), ([20], 7, 13)]
    with prepare(backend, MODEL) as executable:
        assert len({template_for(executable, grouped_feeds(*step)) for step in steps}) == 1


def test_one_template_takes_every_prompt_with_an_empty_past(native):
    prompts = [[30], [5, 17, 1], [64], [2], [1]]
    with prepare(native, MODEL) as executable:
        assert len({template_for(executable, grouped_feeds(each, max(each), 0)) for each in prompts}) == 1


def test_a_sliding_cache_and_a_sink(native):
    feeds = grouped_feeds([9], 7, 8, head=32)
    model = grouped_model(feeds, options=["sink"], local_window_size=6, sliding_window_cache=1)
    with prepare(native, model) as executable:
        for request in (feeds, grouped_feeds([5, 9, 40], 1, 8, head=32)):
            assert_close({"y": run(executable, request)["y"]}, {"y": reference(model)(request)["y"]}, 1e-5)
        with pytest.raises(InvalidArgumentError, match="out of range"):
            run(executable, grouped_feeds([9], 1, 5, head=32))


def test_invalid_lengths_fail_or_change_nothing(native):
    feeds = grouped_feeds([9, 5], 1, 8)
    with prepare(native, MODEL) as executable:
        template = template_for(executable, feeds)
        for last in (-1, 9, -(2**31), 2**31 - 1):
            with pytest.raises(InvalidArgumentError, match="out of range"):
                run(executable, feeds | {"seqlens_k": np.array([8, last], np.int32)})
        for total in (4, 0, -3):
            with pytest.raises(InvalidArgumentError):
                run(executable, feeds | {"total": np.array(total, np.int32)})
        huge = feeds | {"total": np.array(2**31 - 1, np.int32)}
        assert_close(run(executable, huge), run(executable, feeds), 0)
        assert executable.plan([huge[name] for name in executable.graph.inputs]).compiled is template


@pytest.mark.parametrize(("new", "packs"), [(1, []), (32, [2 * 64 * 64])])
def test_a_cpu_packs_each_key_once_for_a_prompt_and_never_for_a_step(native, new, packs):
    if not is_cpu(native):
        pytest.skip("only a CPU packs its operands")
    feeds = grouped_feeds([64], new, 64 - new, heads=(6, 2), head=64)
    with prepare(native, grouped_model(feeds)) as executable:
        specs = executable.schedule([feeds[name] for name in executable.graph.inputs], exact=False).specs
    anchors = (spec.sketch.anchor for spec in specs)
    assert [ix.evaluate(anchor.size) for anchor in anchors if anchor.method == "pack"] == packs
