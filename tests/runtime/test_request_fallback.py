"""Nodes that a backend refuses for one request only."""

import numpy as np
from numpy.testing import assert_array_equal

from tests.runtime.models import parse

NODES = 9


def load(engine):
    """ONNX Runtime refuses the maximum of no booleans, so each empty input makes one node fall back."""
    inputs = ", ".join(f"bool[1, N{n}] x{n}" for n in range(NODES))
    nodes = " ".join(f"m{n} = ReduceMax(x{n}, axes)" for n in range(NODES))
    joined = ", ".join(f"m{n}" for n in range(NODES))
    text = f"""g ({inputs}) => (bool[{NODES}, 1] y) <int64[1] axes = {{1}}> {{
        {nodes} y = Concat<axis = 0>({joined})
    }}"""
    engine.load("n", parse(text))
    return engine._networks["n"]._pipeline


def run(engine, sizes):
    inputs = {f"x{n}": np.ones((1, size), bool) for n, size in enumerate(sizes)}
    assert_array_equal(engine.enqueue("n", inputs)["y"].ravel(), np.array(sizes) > 0)


def on_reference(engine):
    workloads = engine.statistics().networks[0].workloads
    return sum(count for (backend, _), count in workloads.items() if backend == "reference")


def test_any_number_of_nodes_fall_back_and_only_for_that_request(engine):
    pipeline = load(engine)
    run(engine, [0] * NODES)
    made, before = pipeline.all_stages, on_reference(engine)
    run(engine, [1] * NODES)
    assert on_reference(engine) == before > 0
    run(engine, [0] * NODES)
    assert pipeline.all_stages == made


def test_replacement_stages_do_not_pile_up(engine):
    pipeline = load(engine)
    for empty in range(NODES):
        run(engine, [int(n != empty) for n in range(NODES)])
    kept = [node for stage in pipeline.all_stages for node in stage.graph.nodes]
    assert len(kept) == 5 * (NODES + 1)
