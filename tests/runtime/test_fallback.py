"""Networks that are split between backends."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clinfer
from clinfer_server import Runtime
from tests import onnx_text
from tests.runtime.models import COUNT, parse, scale, shared

INPUTS = {
    "a": np.float32([1, 1, 2, 2, 2, 3, 4, 4, 5, 5, 6, 6]).reshape(1, 2, 3, 2),
    "b": np.float32([0, 1, 1, 2, 3, 3, 3, 4, 4, 5, 5, 6]).reshape(1, 2, 3, 2),
    "c": np.arange(12, 0, -1, dtype="float32").reshape(1, 2, 3, 2),
}
DIFFERENCE = [11, 9, 7, 5, 3, 1, -1, -3, -5, -7, -9, -11]


def difference(hint="", *, pooled=False):
    graph = clinfer.Graph()
    a, b, c = (graph.input(name, (1, 2, 3, 2)) for name in INPUTS)
    out = graph.sub(c, graph.add(a, b, name="add"), name="sub", backend=hint)
    graph.output("out", graph.pool(out, "max", (3, 2), name="pool") if pooled else out)
    return graph


def steps(workloads):
    return [(each.name, each.backend, *each.nodes) for each in workloads]


@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize(("first", "second"), [("opencl", "cpu"), ("cpu", "opencl")])
def test_a_hinted_node_runs_on_the_other_backend(runtime, first, second, pooled, imported):
    network = runtime.load_network(difference(second, pooled=pooled), name="split", backends=[first, second])
    expected = [
        ("AdditionWorkload", first, "add"),
        ("CopyMemGeneric", second, "add -> sub"),
        ("SubtractionWorkload", second, "sub"),
    ]
    if pooled:
        expected += [("CopyMemGeneric", first, "sub -> pool"), ("Pooling2dWorkload", first, "pool")]
    assert steps(network.placement) == expected
    assert network.placement[1].method == f"{first} -> {second}"

    io = network.bind()
    for name, values in INPUTS.items():
        io.inputs[name][...] = values
    with network.profile() as profile:
        result = io.run() if imported else network.run(INPUTS)
    assert result["out"].ravel().tolist() == ([11, -1] if pooled else DIFFERENCE)

    ends = [event for event in profile.events if event.method in ("input", "output")]
    assert steps(event for event in profile.events if event not in ends) == expected
    readers, writer = [first, first, second], first if pooled else second
    copies = ["CopyMemGeneric" for backend in readers if backend == "cpu" or not imported]
    output = "SyncMemGeneric" if imported and writer == "opencl" else "CopyMemGeneric"
    assert [event.name for event in ends] == [*copies, output]


def test_a_hint_that_cannot_be_met_falls_through(runtime):
    network = runtime.load_network(difference("reference"), name="split", backends=["cpu"])
    assert {workload.backend for workload in network.placement} == {"cpu"}
    assert network.info.fallbacks == {"sub": "reference: not in this network's backends"}
    assert network.run(INPUTS)["out"].ravel().tolist() == DIFFERENCE


def test_a_hint_for_no_node_is_a_mistake(runtime):
    with pytest.raises(clinfer.InvalidArgumentError, match=r"'subtract'.*\['add', 'sub'"):
        runtime.load_network(difference(), hints={"subtract": "cpu"})


def test_a_node_that_no_backend_takes_fails_the_load_by_name(runtime):
    model = parse("g (float[2] x) => (float[2] y) { [mystery] y = custom.Frobnicate(x) }")
    with pytest.raises(
        clinfer.UnsupportedError, match=r"'mystery' \(Frobnicate\).*opencl: .*cpu: .*reference: "
    ):
        runtime.load_network(model, name="mystery")
    assert "mystery" not in [network.name for network in runtime.networks()]


def test_validation_gives_the_placement_and_loads_nothing(runtime):
    before = {network.name for network in runtime.networks()}
    info = runtime.validate_network(difference("cpu", pooled=True))
    assert {network.name for network in runtime.networks()} == before
    assert steps(info.placement) == steps(
        runtime.load_network(difference("cpu", pooled=True), name="split").placement
    )


def test_shapes_that_depend_on_the_data_reach_the_next_backend(runtime):
    model = parse(
        """g (float[5] x) => (float[1, N] y) <float two = {2}> {
            [find] places = NonZero(x)
            [cast] numbers = Cast<to = 1>(places)
            [scale] y = Mul(numbers, two)
        }"""
    )
    network = runtime.load_network(model, name="split-non-zero", hints={"find": "cpu"})
    assert network.placement[-1].backend == "opencl"
    for values, expected in [([0, 1, 0, 1, 1], [2, 6, 8]), ([0] * 5, []), ([0, 0, 9, 0, 0], [4])]:
        assert network.run({"x": values})["y"].tolist() == [expected]
    result = shared(runtime, np.zeros((1, 2), "float32"))
    network.run({"x": [0, 1, 1, 0, 0]}, {"y": result})
    assert result.array.tolist() == [[2, 4]]


@pytest.mark.parametrize("hinted", ["scale", "negate"])
def test_large_tensors_cross_a_boundary_with_a_worker_as_copies(runtime, hinted):
    graph = clinfer.Graph()
    graph.output(
        "y", graph.op("Neg", graph.mul(graph.input("x", ("rows", "columns")), 2, name="scale"), name="negate")
    )
    network = runtime.load_network(graph, name="split-large", hints={hinted: "cpu"})
    for rows in [300, 2, 900] * 2:
        values = np.random.default_rng(rows).random((rows, 100), "float32")
        with network.profile() as profile:
            assert_array_equal(network.run({"x": values})["y"], values * -2)
        (crossing,) = (event for event in profile.events if event.nodes == ("scale -> negate",))
        assert (crossing.name, crossing.bytes) == ("CopyMemGeneric", values.nbytes)


def test_an_output_over_an_input_waits_for_the_last_stage(runtime):
    model = parse("g (float[3] x) => (float[3] a, float[3] b) { [one] a = Neg(x) [two] b = Mul(a, x) }")
    network = runtime.load_network(
        model, name="split-overlap", backends=["cpu", "reference"], hints={"two": "reference"}
    )
    tensor = shared(runtime, np.float32([1, 2, 3]))
    assert network.run({"x": tensor}, {"a": tensor})["b"].tolist() == [-1, -4, -9]
    assert tensor.array.tolist() == [-1, -2, -3]


def test_a_node_that_is_refused_at_warm_up_moves_on(in_process):
    """ONNX Runtime has this operator, and finds out only by running that it lacks zero points per channel."""
    model = parse(
        """g (uint8[1, 1, 1, 2] x) => (int32[1, 2, 1, 2] y)
        <uint8[2, 1, 1, 1] w = {3, 5}, uint8 x_zero = {0}, uint8[2] w_zero = {1, 2}> {
            [conv] y = ConvInteger(x, w, x_zero, w_zero)
        }"""
    )
    network = in_process.load_network(model, name="refused", backends=["cpu", "reference"])
    assert [workload.backend for workload in network.placement] == ["reference"]
    assert network.info.fallbacks["conv"].startswith("cpu: ")
    assert network.run({"x": [[[[1, 10]]]]})["y"].ravel().tolist() == [2, 20, 3, 30]
    with pytest.raises(clinfer.UnsupportedError, match="'conv'"):
        in_process.load_network(model, name="refused", backends=["cpu"])


def test_a_refusal_of_one_shape_moves_only_that_shape(in_process):
    model = parse("g (bool[1, N] x) => (bool[1, 1] y) <int64[1] axes = {1}> { y = ReduceMax(x, axes) }")
    network = in_process.load_network(model, name="refused", backends=["cpu", "reference"])
    with network.profile() as profile:
        results = [network.run({"x": np.ones((1, size), bool)})["y"].item() for size in (2, 0, 2)]
    assert results == [True, False, True]
    assert [e.backend for e in profile.events if e.name == "ReduceMaxWorkload"] == ["cpu", "reference", "cpu"]


def test_a_shape_at_the_end_of_a_long_chain_falls_back(in_process):
    graph = clinfer.Graph()
    count = graph.input("x", ())
    for _ in range(200):
        count = graph.op("Abs", count + 1)
    graph.output("y", graph.op("Range", np.float32(0), count, np.float32(1), name="range"))
    network = in_process.load_network(graph, name="chain")
    assert "too long a chain" in network.info.fallbacks["range"]
    assert_array_equal(network.run({"x": 3})["y"], np.arange(203))


def test_dilated_pooling_with_automatic_padding_follows_the_specification(in_process):
    pytest.importorskip("onnx", "1.24")  # Older evaluators get it wrong too.
    model = parse(
        """g (float[1, 1, 4] x) => (float[1, 1, 4] y) {
            y = AveragePool<kernel_shape = [2], dilations = [2], auto_pad = "SAME_UPPER">(x)
        }"""
    )
    network = in_process.load_network(model, name="dilated", backends=["cpu", "reference"])
    assert_allclose(network.run({"x": [[[1, 2, 4, 8]]]})["y"], [[[2, 2.5, 5, 4]]])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_division_cannot_kill_the_process(client, dtype):
    model = parse(f"g ({dtype}[N] a, {dtype}[N] b) => ({dtype}[N] y) {{ y = Div(a, b) }}")
    network = client.load_network(model, name="divide", backends=["cpu"])
    smallest = int(np.iinfo(dtype).min)
    assert network.run({"a": [smallest, 7, -7, 7], "b": [-1, -1, 2, -2]})["y"].tolist() == [
        smallest,
        -7,
        -3,
        -3,
    ]
    with pytest.raises(clinfer.InvalidArgumentError, match="zero"):
        network.run({"a": [1], "b": [0]})


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_remainder_cannot_kill_the_process(client, dtype):
    model = parse(f"g ({dtype}[N] a, {dtype}[N] b) => ({dtype}[N] y) {{ y = Mod(a, b) }}")
    network = client.load_network(model, name="remainder", backends=["cpu"])
    y = network.run({"a": [int(np.iinfo(dtype).min), 7, -7, 7], "b": [-1, -1, 3, -3]})["y"]
    assert y.tolist() == [0, 0, 2, -2]


def test_int8_that_is_named_twice_survives_onnx_runtimes_change_to_uint8(in_process):
    model = parse(
        """g (float[2] x) => (float[2] y) <float half = {0.5}, int8 zero = {-3}> {
            q = QuantizeLinear<output_dtype = 3>(x, half, zero); y = DequantizeLinear(q, half, zero)
        }"""
    )
    network = in_process.load_network(model, name="int8", backends=["cpu"])
    assert network.run({"x": [1.1, -100]})["y"].tolist() == [1, -62.5]


def test_the_evaluator_sums_a_long_row_of_float16(in_process):
    model = parse("g (float16[N] x) => (float16[N] y) { y = Softmax(x) }")
    network = in_process.load_network(model, name="long-row", backends=["reference"])
    assert_array_equal(network.run({"x": np.zeros(70_000, "float16")})["y"], np.float16(1 / 70_000))


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_the_evaluator_saturates_what_it_quantises(in_process, dtype):
    text = f"g ({dtype}[5] x, {dtype} s, int8 z) => (int8[5] y) {{ y = QuantizeLinear(x, s, z) }}"
    network = in_process.load_network(parse(text), name="saturated", backends=["reference"])
    y = network.run({"x": [np.inf, 6e4, 2**-15, -6e4, -np.inf], "s": 2**-17, "z": -3})["y"]
    assert y.tolist() == [127, 127, 1, -128, -128]


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (11, "Softmax(x)", np.exp([1, 2, 3, 4]) / np.exp([1, 2, 3, 4]).sum()),
        (11, "LogSoftmax<axis=0>(x)", [1, 2, 3, 4] - np.log(np.exp([1, 2, 3, 4]).sum())),
        (11, "Hardmax<axis=-2>(x)", [0, 0, 0, 1]),
        (13, "Hardmax<axis=-2>(x)", [0, 0, 1, 1]),
        (7, "BatchNormalization<epsilon=0.0, spatial=1>(x, c, c, c, c)", [1, 2, 2, 4]),
        (9, "BatchNormalization<epsilon=0.0>(x, c, c, c, c)", [1, 2, 2, 4]),
    ],
)
def test_the_evaluator_keeps_to_an_old_opset(in_process, opset, node, expected):
    text = f"g (float[1,2,2] x) => (float[1,2,2] y) {{ y = {node} }}"
    model = onnx_text.parse(text, opset, c=np.float32([1, 4])).SerializeToString()
    network = in_process.load_network(model, name="old", backends=["reference"])
    assert_allclose(network.run({"x": [[[1, 2], [3, 4]]]})["y"].ravel(), expected, rtol=1e-5)


def test_the_evaluator_is_given_no_batched_scan(in_process):
    scan = "Scan<num_scan_inputs=1, body=b (s, e) => (t) { t = Add(s, s) }>(lengths, x, x)"
    model = onnx_text.parse(f"g (int64[1] lengths, float[1,2] x) => (float[1,2] y) {{ y = {scan} }}", 8)
    with pytest.raises(clinfer.UnsupportedError, match="opset 9"):
        in_process.load_network(model.SerializeToString(), name="old", backends=["reference"])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_endless_loop_ends_at_the_deadline(runtime, backend):
    network = runtime.load_network(COUNT, name="count", backends=[backend])
    with pytest.raises(clinfer.DeadlineExceededError):
        network.run({"iterations": 2**62, "x": 0}, timeout=0.1)
    assert network.run({"iterations": 3, "x": 1})["y"] == 4


def test_with_no_driver_the_server_says_so_once_and_serves(start_server, tmp_path):
    no_drivers = {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": "", "CLINFER_DEVICE": ""}
    server = start_server(env=no_drivers)
    with server.connect() as client:
        for name in ("one", "two"):
            network = client.load_network(scale(), name=name)
            assert [workload.backend for workload in network.placement] == ["cpu"]
            assert network.run({"x": [[4]]})["y"] == 8
        with pytest.raises(clinfer.NotFoundError, match="no OpenCL device"):
            client.load_network(scale(), backends=["opencl"])
    assert server.log.count("without OpenCL") == 1


def test_a_missing_device_is_an_error():
    with pytest.raises(clinfer.NotFoundError, match="no-such-device"):
        Runtime(device="no-such-device")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_loop_with_no_condition_takes_all_its_iterations(in_process, backend):
    model = onnx.load_from_string(COUNT)
    model.graph.node[0].input[1] = ""
    network = in_process.load_network(model.SerializeToString(), name="count", backends=[backend])
    assert network.run({"iterations": 3, "x": 1})["y"] == 4


def test_the_top_of_an_empty_tensor_is_empty(client):
    model = parse("g (float[N] x, int64[1] k) => (float[K] y, int64[K] i) { y, i = TopK(x, k) }")
    network = client.load_network(model, name="top", backends=["cpu", "reference"])
    assert network.run({"x": [1, 3, 2], "k": [2]})["i"].tolist() == [1, 2]
    assert network.run({"x": np.float32([]), "k": [0]})["y"].shape == (0,)
