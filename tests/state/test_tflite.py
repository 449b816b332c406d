"""TFLite's stateful models, beside LiteRT's interpreter, which keeps their variables between calls."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import clinfer
from tests.formats.tflite_models import Model, T, options, single
from tests.opencl.harness import noise

TANH, RELU = schema.ActivationFunctionType.TANH, schema.ActivationFunctionType.RELU


def w(*shape):
    return T(noise(*shape, seed=sum(shape)) / 2)


def x(*shape):
    return T(noise(*shape), fed=True)


def state(*shape, **rest):
    return T(shape=shape, is_variable=True, **rest)


def lstm(code, given, settings):
    gates = [*[w(4, 3)] * 4, *[w(4, 4)] * 4, *[None] * 3, *[w(4)] * 4, None, None]
    return single(code, [given, *gates, state(2, 4), state(2, 4), *[None] * 4], [T()], settings)


def int8_svdf():
    random = np.random.default_rng(0)

    def integers(dtype, scale, *shape, **rest):
        return T(random.integers(-100, 100, shape).astype(dtype), scale=scale, **rest)

    inputs = [integers("i1", 0.02, 2, 3, fed=True, zero_point=3), integers("i1", 0.01, 8, 3)]
    inputs += [integers("i2", 0.002, 8, 5), integers("i4", 2e-6, 4), state(2, 40, dtype="i2", scale=0.001)]
    result = T(dtype="i1", scale=0.03, zero_point=-128)
    return single("SVDF", inputs, [result], options("SVDF", rank=2, fusedActivationFunction=RELU))


def streaming_sum():
    """A resource variable that starts from a constant, and to which each call adds."""
    handle = "VAR_HANDLE", [], [T(kind="RESOURCE")], options("VarHandle", container="", sharedName="sum")
    model = Model()
    main = model.graph
    model.start_subgraph()
    model.add("ASSIGN_VARIABLE", [*model.add(*handle), w(3)], [])
    model.graph = main
    model.add("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1))
    [variable] = model.add(*handle)
    [total] = model.add("ADD", [x(3), *model.add("READ_VARIABLE", [variable], [T(shape=(3,))])], [T()])
    model.add("ASSIGN_VARIABLE", [variable, total], [])
    model.add("READ_VARIABLE", [variable], [T(shape=(3,))])
    return model


STATEFUL = {
    "variable": streaming_sum(),
    "rnn": single(
        "RNN",
        [x(2, 3), w(4, 3), w(4, 4), w(4), state(2, 4)],
        [T()],
        options("RNN", fusedActivationFunction=TANH),
    ),
    "lstm": lstm("LSTM", x(2, 3), options("LSTM", fusedActivationFunction=TANH)),
    "svdf": single("SVDF", [x(2, 3), w(8, 3), w(8, 5), w(4), state(2, 40)], [T()], options("SVDF", rank=2)),
    "int8 svdf": int8_svdf(),
}
LAYER = lstm(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    x(2, 5, 3),
    options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH),
)


def check_calls(net, model):
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    litert = Interpreter(model_content=model.serialize(), experimental_op_resolver_type=resolver)
    litert.allocate_tensors()
    ([given], [result]), [first] = (net.inputs, net.outputs), model.feeds
    with net.sequence() as sequence:
        for value in (np.roll(first, shift) for shift in range(7)):
            litert.set_tensor(litert.get_input_details()[0]["index"], value)
            litert.invoke()
            expected = litert.get_tensor(litert.get_output_details()[0]["index"])
            found = sequence.run({given.name: value})[result.name]
            np.testing.assert_allclose(found.astype(float), expected, atol=1 if result.quantization else 1e-5)


@pytest.mark.parametrize("name", STATEFUL)
def test_a_file_that_needs_its_state_has_sequences_by_itself(client, name):
    backends = ["opencl" if name in ("variable", "int8 svdf") else "cpu"]
    check_calls(client.load_network(STATEFUL[name].serialize(), backends=backends), STATEFUL[name])


def test_a_recurrent_layer_keeps_its_state_only_if_asked(client):
    check_calls(client.load_network(LAYER.serialize(), state="auto", backends=["cpu"]), LAYER)
    with pytest.raises(clinfer.InvalidArgumentError, match="has no state"):
        client.load_network(LAYER.serialize(), backends=["cpu"]).sequence()
