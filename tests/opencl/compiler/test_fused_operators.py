"""ONNX Runtime's fused operators, expanded for the device."""

import pytest

from tests.opencl.harness import assert_close, prepare, run
from tests.passes.fused_cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_every_expansion_has_kernels(backend, name):
    case = CASES[name]
    with prepare(backend, case.model(11)) as executable:
        feeds = [case.feeds[each] for each in executable.graph.inputs]
        assert executable.schedule(feeds, exact=False).specs


@pytest.mark.parametrize(
    "name",
    ["QEmbedLayerNormalization", "SkipGroupNorm", "FusedConv Clip", "QLinearConv", "DynamicQuantizeLSTM"],
)
def test_an_expansion_is_right_on_the_device(native, name):
    case = CASES[name]
    with prepare(native, case.model(11)) as executable:
        assert_close(run(executable, case.feeds), case.expected(), case.tolerance)


def test_an_inexact_expansion_is_used_only_if_it_is_asked_for(client):
    case = CASES["DynamicQuantizeLSTM"]
    assert_close(client.load_network(case.model(11)).run(case.feeds), case.expected(), 1e-6)
    for options in ({"backends": ["opencl"]}, {"hints": {"DynamicQuantizeLSTM": "opencl"}}):
        assert {each.backend for each in client.validate_network(case.model(11), **options).placement} == {
            "opencl"
        }
