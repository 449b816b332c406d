"""Recurrences, Fourier transforms, Einsum and attention."""

import numpy as np
import pytest
from onnx import parser

import clinfer
from clinfer_server.backends.opencl import OpenCLBackend
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.targets.cpu.target import CpuTarget
from clinfer_server.backends.protocol import CompileOptions
from clinfer_server.formats import read_model
from tests.opencl.harness import with_target
from tests.opencl.operators.bundle import reference

HIDDEN, WIDTH = 21, 10


def layer(model, op, x, *rest, ways=1, hidden=HIDDEN, **attributes):
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * hidden
    weights = [
        model.weights(ways, gates, WIDTH),
        model.weights(ways, gates, hidden),
        model.weights(ways, 2 * gates),
    ]
    return model.add(op, x, *weights, *rest, outputs=2 + (op == "LSTM"), hidden_size=hidden, **attributes)


def test_recurrences_over_open_lengths(each_bundle):
    model = each_bundle
    x = model.input(("t", "n", WIDTH))
    layer(model, "LSTM", x, ways=2, direction="bidirectional")
    layer(model, "GRU", x, None, model.input((1, "n", HIDDEN)), linear_before_reset=1)
    model.check({"t": 5, "n": 2}, {"t": 8, "n": 3}, {"t": 2, "n": 5})
    model.check({"t": 5, "n": 700}, {"t": 7, "n": 701})  # a CPU unrolls these


@pytest.mark.parametrize("batch", [5, 80], ids=["looped", "unrolled on a CPU"])
def test_recurrences_with_every_option(bundle, batch):
    model = bundle()
    x, lengths = (
        model.input((6, batch, WIDTH)),
        model.input((batch,), "int32", then=lambda _: np.resize(np.int32([6, 1, 0, 4, 3]), batch)),
    )
    state, memory = model.input((1, batch, HIDDEN)), model.input((1, batch, HIDDEN))
    layer(
        model, "LSTM", x, lengths, state, memory, model.weights(1, 3 * HIDDEN), direction="reverse", clip=0.8
    )
    layer(model, "LSTM", x, input_forget=1)
    layer(
        model,
        "GRU",
        x,
        lengths,
        state,
        activations=["HardSigmoid", "Softsign"],
        activation_alpha=[0.3],
        activation_beta=[0.4],
    )
    layer(model, "RNN", x, ways=2, direction="bidirectional", activations=["Relu", "Tanh"])
    model.check()


@pytest.mark.parametrize(
    ("on_cpu", "batch", "launches"),
    [(True, 1, range(2, 5)), (True, 40, range(60, 70)), (False, 40, range(2, 5))],
)
def test_steps_share_their_kernels_and_small_ones_their_launch(bundle, on_cpu, batch, launches):
    model, backend = bundle(), OpenCLBackend(portable=True)
    backend = with_target(backend, CpuTarget(backend.target.hardware)) if on_cpu else backend
    layer(model, "LSTM", model.input((30, batch, WIDTH)))
    executable = backend.prepare(read_model(model.graph.to_onnx()), CompileOptions())
    specs = executable.schedule(list(model.feeds().values()), exact=True).specs
    assert len({generate(spec).name for spec in specs}) < 10
    assert len(specs) in launches


@pytest.mark.parametrize("hidden", [1, 3, 64, 75])
def test_a_new_length_of_a_looped_layer_compiles_nothing(bundle, hidden):
    model = bundle()
    x = model.input(("t", 1, WIDTH))
    for op in ("LSTM", "GRU"):
        layer(model, op, x, hidden=hidden)
    backend = OpenCLBackend()
    executable = backend.prepare(read_model(model.graph.to_onnx()), CompileOptions())
    plans = [executable.plan([np.zeros((length, 1, WIDTH), "float32")]) for length in (9, 2, 40, 3000)]
    assert len({id(plan.compiled) for plan in plans}) == 1
    model.check({"t": 9}, {"t": 1}, {"t": 70})


def test_a_very_long_sequence_is_refused(bundle):
    model = bundle()
    model.add(
        "RNN",
        model.input((3000, 1, 2)),
        model.weights(1, 400, 2),
        model.weights(1, 400, 400),
        hidden_size=400,
    )
    with pytest.raises(clinfer.UnsupportedError, match="2,048 steps"):
        model.load()


def test_scan_in_both_directions(bundle):
    body = parser.parse_graph("""
        body (float[3] state, float[3] a, float[3] b) => (float[3] next, float[3] first, float[3] second) {
            mixed = Mul(state, a)
            next = Add(mixed, b)
            first = Tanh(next)
            second = Identity(a)
        }""")
    model = bundle()
    inputs = model.input((3,)), model.input((5, 3)), model.input((3, 5))
    layout = {"scan_input_axes": [0, 1], "scan_input_directions": [0, 1]}
    layout |= {"scan_output_axes": [1, 0], "scan_output_directions": [0, 1]}
    model.add("Scan", *inputs, outputs=3, body=body, num_scan_inputs=2, **layout)
    model.check()


def test_fourier_transforms(bundle):
    model = bundle()
    model.add("STFT", model.input(("n", "samples", 1)) * 0.1, 160, np.hanning(400).astype(np.float32))
    x = model.input(("n", 23, 2))
    model.add("DFT", x, 30, 1, inverse=1)
    model.add("DFT", x, 17, 1)
    model.add("DFT", x, 45, 1, inverse=1, onesided=1)
    model.check({"n": 2, "samples": 1000}, {"n": 3, "samples": 1777}, oracle=reference)


def test_einsum(bundle):
    model = bundle()
    for equation, *shapes in [
        ("bqhd,bkhd->bhqk", ("n", "t", 3, 20), ("n", "t", 3, 20)),
        ("...ij,...jk", ("n", 1, 5, "t"), (1, 4, "t", 7)),
        ("ij,jk,kl->li", ("n", 6), (6, "t"), ("t", 5)),
        ("ij,k->k", (5, 6), ("t",)),
        ("i,j", ("n",), ("t",)),
        ("bii->b", ("n", "t", "t")),
    ]:
        model.add("Einsum", *map(model.input, shapes), equation=equation)
    model.check({"n": 2, "t": 19}, {"n": 3, "t": 45})


def test_attention_over_open_lengths(bundle):
    model = bundle(23)
    query, key, value = (model.input(("n", heads, "t", 16)) for heads in (4, 2, 2))
    angles = model.values((64, 8))
    query = model.add(
        "RotaryEmbedding", query, np.cos(angles), np.sin(angles), model.input(("n", "t"), "int64", (0, 64))
    )
    model.add("RMSNormalization", model.add("Attention", query, key, value, is_causal=1), model.weights(16))
    model.check({"n": 2, "t": 19}, {"n": 3, "t": 45}, oracle=reference)
