import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import clinfer
from clinfer_server.formats import read_model
from clinfer_server.passes.partition import partition
from tests.runtime.models import parse


def split(text, lacks, hints=None):
    """The parts, when the first of two backends lacks some operators."""

    def refusal(backend, node):
        return "lacks it" if backend == "fast" and node.op in lacks else None

    return partition(read_model(parse(text)), ["fast", "slow"], hints or {}, refusal)


def layout(result):
    return [(part.backend, *(node.outputs[0] for node in part.graph.nodes)) for part in result.parts]


def test_parallel_branches_share_their_boundaries():
    result = split(
        """g (float[2] x) => (float[2] y) {
            a = Relu(x) [first] b = Sin(a) c = Neg(b)
            d = Abs(x) [second] e = Sin(d) y = Add(c, e)
        }""",
        lacks={"Sin"},
    )
    assert layout(result) == [("fast", "a", "d"), ("slow", "b", "e"), ("fast", "c", "y")]
    assert result.fallbacks == {"first": "fast: lacks it", "second": "fast: lacks it"}


def test_the_first_backend_need_not_go_first():
    result = split("g (float[2] x) => (float[2] y) { a = Relu(x) b = Sin(x) y = Add(a, b) }", lacks={"Sin"})
    assert layout(result) == [("slow", "b"), ("fast", "a", "y")]


SHAPE_ARITHMETIC = """g (float[N, 2] x) => (float[M] y) {
    a = Sin(x) shape = Shape(a) [product] size = ReduceProd(shape) b = Cos(a) y = Reshape(b, size)
}"""


def test_shape_arithmetic_joins_its_neighbours():
    result = split(SHAPE_ARITHMETIC, lacks={"Sin", "Cos", "Reshape"})
    assert layout(result) == [("slow", "a", "shape", "size", "b", "y")]


def test_only_a_shape_crosses_a_boundary_for_shape_arithmetic():
    result = split(
        "g (float[N] x) => (float[N] y) { a = Sin(x) s = Shape(a) c = ConstantOfShape(s) y = Add(c, x) }",
        lacks={"Sin"},
        hints={"Add": "fast"},
    )
    assert [part.graph.outputs for part in result.parts] == [("s",), ("y",)]


def test_a_hint_pins_shape_arithmetic():
    result = split(SHAPE_ARITHMETIC, lacks={"Sin", "Cos", "Reshape"}, hints={"product": "fast"})
    assert ("fast", "size") in layout(result)


def test_a_sequence_never_crosses_a_boundary():
    result = split(
        """g (float[2] x, int64 i) => (float[2] y) {
            list = SequenceConstruct(x, x) a = SequenceAt(list, i) [relu] b = Relu(a)
            longer = SequenceInsert(list, b) c = SequenceAt(longer, i) y = Neg(c)
        }""",
        lacks={"SequenceConstruct", "SequenceAt", "SequenceInsert"},
    )
    assert layout(result) == [("slow", "list", "a", "b", "longer", "c"), ("fast", "y")]
    assert "not a tensor" in result.fallbacks["relu"]


OPERATORS = {"Add": np.add, "Sub": np.subtract, "Max": np.maximum, "Measure": lambda a, b: a + b.size}
earlier = st.integers(0, 100)
layers = st.tuples(
    st.sampled_from(sorted(OPERATORS)), earlier, earlier, st.sampled_from(["cpu", "reference"])
)


@pytest.mark.parametrize("columns", [3, 20_000])
@settings(max_examples=25)
@given(st.lists(layers, min_size=1, max_size=10), st.sets(earlier, max_size=2))
def test_any_placement_gives_the_same_result(in_process, columns, drawn, extra_outputs):
    graph = clinfer.Graph()
    tensors, values = [graph.input("x", ("n",))], [np.linspace(-1, 1, columns, dtype="float32")]
    for op, i, j, backend in drawn:
        a, b = tensors[i % len(tensors)], tensors[j % len(tensors)]
        if op == "Measure":
            b = graph.op("Cast", graph.op("Size", b), to=1)
        tensors.append(graph.op("Add" if op == "Measure" else op, a, b, backend=backend))
        values.append(OPERATORS[op](values[i % len(values)], values[j % len(values)]))
    wanted = {f"y{index % len(values)}": index % len(values) for index in {-1, *extra_outputs}}
    for name, index in wanted.items():
        graph.output(name, tensors[index])

    network = in_process.load_network(graph, name="random-split", backends=["cpu", "reference"])
    with network.bind({"x": (columns,)}) as io:
        io.inputs["x"][...] = values[0]
        for results in (network.run({"x": values[0]}), io.run()):
            for name, index in wanted.items():
                assert_allclose(results[name], values[index], rtol=1e-6)
