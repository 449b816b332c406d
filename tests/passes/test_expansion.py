"""What holds for every expansion: which nodes stay, opsets, subgraphs, shapes and names."""

import numpy as np
import pytest

from clinfer_server import Runtime
from tests.opencl.harness import assert_close, noise, reference
from tests.passes.fused_cases import CASES, ROW, ROWS
from tests.passes.fused_models import check_expansion, expanded, fused_model


@pytest.mark.parametrize("opset", [9, 11, 13, 18, 23])
@pytest.mark.parametrize("name", CASES)
def test_an_expansion_is_right_in_every_opset(name, opset):
    case = CASES[name]
    check_expansion(case.model(opset), case.feeds, case.expected(), case.tolerance)


def test_a_file_with_no_default_opset_gets_one():
    expected = reference(fused_model("y = ms.Gelu(x)", ROWS))(ROWS)
    check_expansion(fused_model("y = ms.Gelu(x)", ROWS, opset=None), ROWS, expected)


def test_an_old_opset_is_kept_if_a_node_would_mean_something_else():
    model = fused_model("t = Clip<min=0.0>(x); y = SimplifiedLayerNormalization(t, g)", ROWS, opset=7, **ROW)
    assert check_expansion(model, ROWS).opsets[""] == 10


@pytest.mark.parametrize(
    "body",
    [
        "y = ms.Gelu<novel=1>(x)",
        "y = ms.FastGelu<bias=1>(x)",
        'y = ms.QuickGelu<alpha="text">(x)',
        "y = ms.Gelu(x, b)",
        'y = ms.BiasGelu("", b)',
        "y = ms.BiasGelu(x)",
        "y, more = ms.Gelu(x)",
        "y, mean = ms.SkipSimplifiedLayerNormalization(x, x, g)",
        "y = SimplifiedLayerNormalization<axis=3>(x, g)",
        "y = SimplifiedLayerNormalization<stash_type=11>(x, g)",
    ],
)
def test_a_form_that_is_not_covered_stays_as_it_is(body):
    [node] = expanded(fused_model(body, ROWS, **ROW)).nodes
    assert f"{node.op}<" in body or f"{node.op}(" in body


def test_subgraphs_are_expanded():
    feeds = {**ROWS, "c": np.array(True)}
    branches = (
        "then_branch = a () => (float[] p) { p = SimplifiedLayerNormalization<axis=2>(t, g) },"
        "else_branch = e () => (float[] q) { q = ms.Gelu(t) }"
    )
    check_expansion(fused_model(f"t = ms.Gelu(x); y = If<{branches}>(c)", feeds, **ROW), feeds)


def test_float16_is_computed_in_float32():
    """The squares overflow in float16."""
    feeds = {"x": (noise(2, 3, 8) * 1000).astype(np.float16)}
    body = "t = ms.SkipSimplifiedLayerNormalization(x, x, g); y = LayerNormalization(x, g); z = Neg(t)"
    model = fused_model(body, feeds, "float16 y, float16 z", 11, g=ROW["g"].astype(np.float16))
    check_expansion(model, feeds, tolerance=2e-3)


@pytest.mark.parametrize(("hint", "backend"), [(None, "opencl"), ("opencl", "opencl"), ("cpu", "cpu")])
def test_a_fused_node_keeps_its_name_for_hints_and_placement(hint, backend):
    model = fused_model("[mine] t = ms.BiasGelu(x, b); y = Neg(t)", ROWS, opset=11, **ROW)
    with Runtime() as runtime:
        network = runtime.load_network(model, hints={"mine": hint} if hint else {})
        assert_close(network.run(ROWS), reference(model)(ROWS))
        assert [step.backend for step in network.placement if "mine" in step.nodes] == [backend]
