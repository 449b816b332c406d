"""A Scan over a recurrent cell as one kernel, and the TFLite layers that are translated to one."""

import numpy as np
import pytest

from tests.formats.tflite_models import Model, T, options, run_litert, run_translated
from tests.onnx_text import parse
from tests.opencl.harness import assert_close, noise, reference

WIDTH = 20


def scan(cell, directions=""):
    return parse(
        f"""g (float[B,{WIDTH}] first, float[T,B,{WIDTH}] x) => (float[B,?] last, float[T,B,?] y) {{
            last, y = Scan<num_scan_inputs=1{directions}, body = cell (float[B,{WIDTH}] h, float[B,{WIDTH}] a)
                => (float[B,{WIDTH}] next, float[B,{WIDTH}] out) {{
                p = MatMul(h, w); s = Add(p, a); {cell}; out = Identity(next) }}>(first, x) }}""",
        w=noise(WIDTH, WIDTH) / 5,
        rows=noise(3, WIDTH),
    ).SerializeToString()


def run_scan(runtime, model, *sizes):
    """Whether it ran as one kernel."""
    net = runtime.load_network(model, shapes=[{"x": (*sizes[0], WIDTH)}])
    for steps, batch in sizes:
        feeds = {"first": noise(batch, WIDTH), "x": noise(steps, batch, WIDTH)}
        assert_close(net.run(feeds), reference(model)(feeds))
    return "recurrence" in [each.method for each in net.placement]


@pytest.fixture(params=["opencl", "portable"])
def each_runtime(request):
    return request.getfixturevalue(request.param)


def test_a_cell_is_looped_for_any_length_and_batch(each_runtime):
    backwards = ", scan_input_directions=[1], scan_output_directions=[1]"
    model = scan("t = Tanh(s); q = MatMul(t, w); next = Mul(q, t)", backwards)
    assert run_scan(each_runtime, model, (5, 3), (9, 1))


@pytest.mark.parametrize(
    ("cell", "directions"),
    [
        ("next = Softmax<axis=0>(s)", ""),
        ("next = Add(s, rows)", ""),
        ("next = Tanh(s)", ", scan_input_directions=[1]"),
    ],
)
def test_any_other_body_is_unrolled(opencl, cell, directions):
    assert not run_scan(opencl, scan(cell, directions), (2, 3))


def integer_lstm(*, coupled=False, peepholes=False, projected=False, normalised=False, cell_bits=3):
    random, size = np.random.default_rng(0), 6 if projected else WIDTH

    def codes(dtype, shape, scale, most=127):
        return T(random.integers(-most, most, shape, dtype), scale=scale)

    def gates(*form, wanted=True):
        return [codes(*form) if wanted and (gate or not coupled) else None for gate in range(4)]

    state = {"dtype": np.int8, "scale": 1 / 125, "zero_point": -3}
    inputs = [T(random.integers(-128, 128, (2, 12, 5), np.int8), fed=True, scale=0.02, zero_point=9)]
    inputs += gates(np.int8, (WIDTH, 5), 0.011) + gates(np.int8, (WIDTH, size), 0.004)
    inputs += gates(np.int16, WIDTH, 2e-5, 30_000, wanted=peepholes)[:3]
    inputs += (
        gates(np.int32, WIDTH, 4e-5 / 1024, 10**7) if normalised else gates(np.int32, WIDTH, 2.2e-4, 4000)
    )
    inputs += (
        [codes(np.int8, (size, WIDTH), 0.003), codes(np.int32, size, 2.4e-5)] if projected else [None] * 2
    )
    inputs += [T(shape=(2, size), is_variable=True, **state)]
    inputs += [T(shape=(2, WIDTH), dtype=np.int16, is_variable=True, scale=2.0 ** (cell_bits - 15))]
    inputs += gates(np.int16, WIDTH, 4e-5, 30_000, wanted=normalised)
    intermediates = [T(dtype=np.int16, shape=(0,), scale=5e-4)] * 4 + [T(shape=(0,), **state)]
    settings = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4, cellClip=2.5, projClip=0.7)
    model = Model()
    model.add(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [T(shape=(2, 12, size), **state)], settings, intermediates
    )
    return model


def assert_as_litert(ours, model):
    """float32 may round one of LiteRT's products the other way."""
    difference = abs(ours.astype(int) - run_litert(model)[0])
    assert difference.max() <= 1
    assert difference.mean() < 0.005


def test_an_8_bit_lstm_is_one_kernel_with_litert_s_results(each_runtime):
    model = integer_lstm()
    net = each_runtime.load_network(model.serialize())
    assert_as_litert(*net.run({net.inputs[0].name: model.feeds[0]}).values(), model)
    assert "recurrence" in [each.method for each in net.placement]


@pytest.mark.parametrize(
    "form",
    [{"coupled": True}, {"peepholes": True}, {"projected": True}, {"cell_bits": 0}, {"cell_bits": 6}],
    ids=str,
)
def test_the_forms_of_an_8_bit_lstm(form):
    model = integer_lstm(**form)
    assert_as_litert(run_translated(model)[0], model)


def test_an_8_bit_lstm_with_normalisation():
    model = integer_lstm(normalised=True, peepholes=True)
    assert abs(run_translated(model)[0].astype(int) - run_litert(model)[0]).max() <= 1
