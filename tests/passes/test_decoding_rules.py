"""The length proof lets a step compare its token's position with the keys', and do nothing else with it."""

import numpy as np
import pytest

from clinfer_server.formats import read_model
from clinfer_server.passes import simplify
from clinfer_server.passes.batch_axis import UnprovedError, prove
from clinfer_server.passes.length_axis import prove_lengths
from tests.onnx_text import parse

RANGE = "position = Range(past, total, one)"
SHIFTED = "steps = Range(zero, count, one); position = Add(steps, past)"


def proof_for(position, comparison, count=1):
    text = f"""g (float[batch, length] x) => (float[batch, length] y) {{
        sizes = Shape(x); total = Gather(sizes, one); past = Sub(total, count); keys = Range(zero, total, one)
        {position}; is_seen = {comparison}; y = Where(is_seen, x, other)
    }}"""
    model = parse(text, zero=0, one=1, count=count, other=np.float32(-1))
    return prove_lengths(prove(simplify(read_model(model))))


@pytest.mark.parametrize("position", [RANGE, SHIFTED])
@pytest.mark.parametrize("comparison", ["LessOrEqual(keys, position)", "Less(position, keys)"])
def test_a_causal_mask_is_proved(position, comparison):
    assert proof_for(position, comparison).sizes({"x": (1, 5)})


@pytest.mark.parametrize("comparison", ["Less(keys, position)", "Equal(keys, position)"])
def test_a_mask_that_shows_where_the_position_is_is_not(comparison):
    with pytest.raises(UnprovedError):
        proof_for(RANGE, comparison)


def test_several_new_tokens_run_unpadded():
    assert proof_for(RANGE, "LessOrEqual(keys, position)", count=2).sizes({"x": (1, 5)}) is None
