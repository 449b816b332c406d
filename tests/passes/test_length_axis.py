"""The proof that padding stays out of the results, against what each request really gets alone."""

from collections import Counter

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from clinfer_server.formats import read_model
from clinfer_server.graph.onnx_proto import to_model
from clinfer_server.graph.structure import prune
from clinfer_server.passes import simplify
from clinfer_server.passes.batch_axis import UnprovedError, prove
from clinfer_server.passes.length_axis import prove_lengths
from tests import onnx_text
from tests.opencl.harness import assert_close, noise, reference
from tests.passes.padded_runs import PaddedBatch
from tests.passes.random_lengths import RandomLengths
from tests.passes.test_batch_axis import COLUMN, CONSTANTS, FLAT, MEASURES, PROVED, branch

WEIGHTS = {
    "square": noise(6, 6),
    "gates": noise(1, 8, 6),
    "loops": noise(1, 8, 2),
    "table": noise(99, 6),
    "filters": noise(6, 6, 3),
    "far": np.int64([2**62]),
    "gains": noise(6),
    "unit": np.float32(1),
    "two": np.float32(2),
    "share": np.float16(0.3),
}
CHANNELS_FIRST = "c = Transpose<perm = [0, 2, 1]>(x) "


def graph_of(nodes, inputs="float[N, T, 6] given", opset=20):
    """`x` is the input, but for its zeros, which are NaN. So padding that is read always shows."""
    text = f"g ({inputs}) => (y) {{ one = Div(given, given) x = Mul(given, one) {MEASURES} {nodes} }}"
    return simplify(read_model(onnx_text.parse(text, opset, **CONSTANTS | WEIGHTS).SerializeToString()))


def runner(graph):
    return reference(to_model(graph).SerializeToString())


def requests_of(*lengths):
    return [{"given": noise(1 + index % 2, length, 6)} for index, length in enumerate(lengths)]


PADDED = {
    **{
        name: PROVED[name][0]
        for name in (
            "a mask read from the flattened rows",
            "each row picks its own step",
            "heads in the batch axis",
            "steps before rows in one axis",
            "positions",
            "positions cut from a table",
            "a mask as PyTorch expands it",
            "a state of zeros",
            "the mean by another size",
        )
    },
    "a sum of ones": "o = ConstantOfShape<value = float[1] {1}>(shape) y = ReduceSum(o, v1)",
    "one view is masked with two values": """a = Transpose<perm = [0, 2, 1]>(x) s = ReduceSum(a, v2)
        m = ReduceMax(a, v2) l = ReduceMin(x, v1) k = Transpose<perm = [0, 2, 1]>(l) y = Sum(s, m, k)""",
    "a softmax is also read by a minimum": """p = Softmax<axis = 1>(x) q = Transpose<perm = [0, 2, 1]>(x)
        a = MatMul(q, p) l = ReduceMin(p, v1) y = Add(a, l)""",
    "a NaN softmax is zeroed, and also counted": """l = Log(zero) e = Add(x, l) p = Softmax<axis = 1>(e)
        bad = IsNaN(p) w = Where(bad, zero, p) q = Transpose<perm = [0, 2, 1]>(x) a = MatMul(q, w)
        any = ReduceMax(bad, v1) f = Cast<to = 1>(any) y = Add(a, f)""",
    "all steps are positive": """a = Abs(x) b = Greater(a, zero) c = ReduceMin(b, v1) y = Cast<to = 1>(c)""",
    "a convolution past the end": CHANNELS_FIRST + "y = Conv<pads = [0, 2], dilations = [2]>(c, filters)",
    "a maximum past the end": """a = Abs(given) b = Neg(a) c = Transpose<perm = [0, 2, 1]>(b)
        y = MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1>(c)""",
    "pairs of steps": "to = Concat<axis = 0>(ns, rest, v2, v6) a = Reshape(x, to) y = ReduceMean(a, v1)",
    "channels merged with the length": CHANNELS_FIRST + "a = Flatten(c) b = Softmax(a) s = Shape(c) "
    "y = Reshape(b, s)",
    "a first token is added": "f = Slice(x, v0, v1, v1) a = Concat<axis = 1>(f, x) y = Softmax<axis = 1>(a)",
    "sizes from floats": """f = Cast<to = 1>(ts) r = Sqrt(f) u = Ceil(r) e = Cast<to = 7>(u)
        a = Slice(x, v0, e, v1) y = ReduceMean(a, v1)""",
    "a size from floats that are exact": """f = Cast<to = 1>(ts) h = Div(f, two) u = Ceil(h)
        e = Cast<to = 7>(u) y = Slice(x, v0, e, v1)""",
    "a rounded number": "f = Cast<to = 1>(t) l = Log(f) r = Reciprocal(l) y = Mul(x, r)",
    "reversed by its length": """e = Expand(ts, ns)
        y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, e)""",
    "a spectrogram": 'a = Slice(x, v0, v1, v2) y = STFT(a, i2, "", i3)',
    "same pads with a stride": CHANNELS_FIRST
    + 'y = Conv<auto_pad = "SAME_UPPER", strides = [2]>(c, filters)',
    "a dynamic scale": """a = Add(x, one) q, s, z = DynamicQuantizeLinear(a)
        y = DequantizeLinear(q, s, z)""",
}


@pytest.mark.parametrize("case", PADDED)
def test_each_request_gets_what_it_would_alone(case):
    graph, requests = graph_of(PADDED[case]), requests_of(4, 10, 6)
    batch, alone = PaddedBatch(graph, requests), runner(graph)
    for request, outputs in zip(requests, batch.split(runner(batch.graph)(batch.inputs)), strict=True):
        assert np.isfinite(outputs["y"]).all()
        assert_close(outputs, alone(request))


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = ReduceMean<keepdims = 0>(c, rest)", 1000),
        ("y = GlobalAveragePool(c)", 1000),
        ("a = InstanceNormalization(c, gains, gains) b = Unsqueeze(gains, v1) y = Sub(a, b)", 0),
    ],
)
def test_the_mean_of_equal_whole_numbers_is_exact(nodes, expected):
    """A rounding error would grow in a Floor, a comparison, or a division by a variance of zero."""
    requests = [{"given": np.full((1, length, 6), 1000, np.float32)} for length in range(1, 22)]
    batch = PaddedBatch(graph_of(CHANNELS_FIRST + nodes), requests)
    for outputs in batch.split(runner(batch.graph)(batch.inputs)):
        np.testing.assert_array_equal(outputs["y"], expected)


@pytest.mark.parametrize(
    ("nodes", "lengths"),
    [
        (PADDED["pairs of steps"], (4, 5, 8)),
        (PADDED["same pads with a stride"], (4, 5)),
        (PADDED["positions cut from a table"], (4, 100)),
        (CHANNELS_FIRST + "y = Conv(c, filters)", (2, 5)),
        (CHANNELS_FIRST + "y = AveragePool<kernel_shape = [2], dilations = [2], pads = [1, 1]>(c)", (1, 5)),
        (CHANNELS_FIRST + "y = MaxPool<kernel_shape = [2], dilations = [2], pads = [1, 1]>(c)", (1, 5)),
        ("y = Gather<axis = 1>(x, i3)", (3, 5)),
        ("e = Mod(ts, v4) y = Slice(x, v0, e, v1)", (3, 5)),
        # Backends keep the product as 3.0005, which float16 would round to 3.
        (
            "f = Cast<to = 10>(ts) p = Mul(f, share) u = Ceil(p) e = Cast<to = 7>(u) y = Slice(x, v0, e, v1)",
            (10, 15),
        ),
        # ONNX Runtime fuses the product into 41 / 41.
        ("f = Cast<to = 1>(t) r = Div(unit, f) p = Mul(r, f) u = Floor(p) y = Add(x, u)", (41, 64)),
    ],
)
def test_requests_that_fail_a_guard_are_kept_apart(nodes, lengths):
    assert PaddedBatch(graph_of(nodes), requests_of(*lengths)).inputs is None


@pytest.mark.parametrize(
    "nodes",
    [
        "i = ArgMax<axis = 1>(x) j = Mul(i, i0) k = Add(j, i3) y = GatherElements<axis = 1>(x, k)",
        "e = Expand(v4, ns) y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, e)",
    ],
)
def test_an_index_into_the_padding_fails_as_it_would_alone(nodes):
    batch = PaddedBatch(graph_of(nodes), requests_of(3, 5))
    with pytest.raises((Fail, InvalidArgument)):
        runner(batch.graph)(batch.inputs)


REFUSED = {
    "e = Expand(ts, ns) y = Tile(e, v2)": "repeats rows that may differ",
    "y = Identity(ts)": "output 'y' holds the length",
    CHANNELS_FIRST + "y = Flatten(c)": "merges it with another axis",
    CHANNELS_FIRST + "y = MatMul(c, table)": "pairs the length with a size that does not depend on it",
    'y = DFT(x, "", i1)': "would read the padding of 'x'",
    "r = Range(i0, t, i1) y = ReduceSum(r)": "which all rows share",
    COLUMN + "b = Sub(best, i1) at = Concat<axis = 1>(rows, b) y = GatherND(x, at)": "may point at padding",
    FLAT + "at = Add(starts, v3) y = Gather(flat, at)": "may point at padding",
    "c = Less(t, i3) " + branch("q = Neg(x)"): r"\(If\) is not known to keep padding out",
}


@pytest.mark.parametrize("nodes", REFUSED)
def test_what_is_not_proved_says_why(nodes):
    proof = prove(graph_of(nodes))
    with pytest.raises(UnprovedError, match=f"^with the length on axis 1 of 'given', .*{REFUSED[nodes]}"):
        prove_lengths(proof)


@pytest.mark.parametrize(
    ("inputs", "axes"),
    [
        ("float[N, T, 6] given, float[N, T, 1] other", {"given": 1, "other": 1}),
        ("float[N, ?, 6] given, float[N, ?, 1] other", {"given": 1, "other": 1}),
        ("float[N, T, F] given, float[N, 1, 1] other", {"given": 1}),
    ],
)
def test_the_length_is_found_whatever_the_inputs_call_it(inputs, axes):
    assert prove_lengths(prove(graph_of("a = MatMul(x, square) y = Add(a, other)", inputs))).inputs == axes


def test_a_window_must_fit_along_an_axis_that_is_not_the_length():
    """ONNX Runtime pools a size of 1 to 1, where the formula gives 0."""
    nodes = "a = Unsqueeze(x, v1) y = MaxPool<kernel_shape = [2, 1], strides = [2, 1]>(a)"
    lengths = prove_lengths(prove(graph_of(nodes, "float[N, H, T] given")))
    assert lengths.sizes({"given": (1, 2, 5)}).length == 5
    assert lengths.sizes({"given": (1, 1, 5)}) is None


def test_inputs_of_different_lengths_are_not_padded():
    graph = graph_of("y = Add(x, other)", "float[N, ?, 6] given, float[N, ?, 6] other")
    lengths = prove_lengths(prove(graph))
    assert lengths.sizes({"given": (2, 5, 6), "other": (2, 5, 6)}).length == 5
    assert lengths.sizes({"given": (2, 5, 6), "other": (2, 1, 6)}) is None


def verdict_on(seed, run_padded=runner):
    """A padded batch must fail exactly if a request would alone, and else give what each would get."""

    def outcome(run, inputs):
        try:
            return run(inputs)
        except Exception:
            return None

    case = RandomLengths(seed)
    graph, requests = prune(read_model(case.model())), [{"x": run["x"]} for run in case.runs]
    try:
        if prove(graph).inputs["x"] != case.axis:
            return "another batch axis"
        batch = PaddedBatch(graph, requests)
    except UnprovedError as error:
        return "refused" if "with the length" in str(error) else "not batched"
    if batch.inputs is None:
        return "kept apart"
    if not (run_alone := outcome(runner, graph)):
        return "invalid"
    alone = [outcome(run_alone, request) for request in requests]
    outputs = outcome(run_padded(batch.graph), batch.inputs)
    assert (outputs is None) == (None in alone), (seed, case)
    if outputs is None:
        return "fails"
    for found, expected in zip(batch.split(outputs), alone, strict=True):
        assert_close(found, expected, 1e-3)
    return "right"


def test_whatever_is_proved_holds_for_random_graphs_and_lengths():
    verdicts = Counter(map(verdict_on, range(600)))
    assert verdicts["right"] > 200
    assert verdicts["refused"] + verdicts["kept apart"] < verdicts["right"] * 0.6
