"""Traffic whose shapes change: what a new shape costs the host, and what the background compiler takes on."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

import clinfer
from clinfer_server.runtime.specialiser import HOT_RUNS, Specialiser
from tests.opencl.harness import assert_close, noise, prepare, reference, run, with_target

WIDTH = 64


def attention_layers(count):
    """Some of its intermediates grow with the length, and some with its square."""
    graph = clinfer.Graph()
    x = graph.input("x", ("rows", "length", WIDTH))
    for layer in range(count):
        keys = graph.op("MatMul", x, noise(WIDTH, WIDTH, seed=layer) / WIDTH)
        scores = graph.op("MatMul", x, graph.op("Transpose", keys, perm=[0, 2, 1]))
        x = graph.op("Tanh", graph.op("MatMul", graph.softmax(scores, axis=-1), keys) + x)
    graph.output("y", x)
    return graph.to_onnx()


def test_shapes_that_alternate_in_two_execution_contexts_get_right_results(backend):
    model, draw = attention_layers(3), random.Random(0)
    shapes = [(draw.randint(1, 4), draw.randint(2, 200), WIDTH) for _ in range(20)]
    feeds = [{"x": noise(*shape)} for shape in (*shapes, *draw.sample(shapes, len(shapes)))]
    with prepare(with_target(backend, has_own_memory=True), model) as executable:
        executable.plan([noise(1, 32, WIDTH)])
        with ThreadPoolExecutor(2) as threads:
            results = list(threads.map(lambda each: run(executable, each), feeds))
    for found, expected in zip(results, map(reference(model), feeds), strict=True):
        assert_close(found, expected)


def calls_in(function):
    """How many Python functions are called while it runs."""
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call")


def test_a_new_shape_makes_no_more_calls_in_a_deeper_network(backend):
    def calls(layers):
        with prepare(backend, attention_layers(layers)) as executable:
            for shape in (1, 32), (2, 40):
                run(executable, {"x": noise(*shape, WIDTH)})
            feeds = {"x": noise(2, 33, WIDTH)}
            return calls_in(lambda: run(executable, feeds))

    assert calls(12) <= calls(3) + 10  # the garbage collector may run callbacks


def test_inputs_that_keep_growing_seldom_need_new_buffers(native):
    with prepare(native, attention_layers(1)) as executable:
        held = set()
        for length in range(100, 200):
            run(executable, {"x": noise(1, length, WIDTH)})
            held.add(executable.device_bytes)
    assert len(held) < 20


@contextmanager
def serving(backend):
    """An executable, and a function that notes a run as a stage does and waits for any job."""
    with prepare(backend, attention_layers(1)) as executable, ThreadPoolExecutor(1) as background:
        specialiser = Specialiser(executable, background)
        executable.plan([noise(1, 32, WIDTH)])

        def note(rows, length, *, is_batch=False):
            inputs = [np.zeros((rows, length, WIDTH), np.float32)]
            plan = executable.plan(inputs)
            specialiser.note_run(inputs, plan.info, is_batch, False)
            background.submit(int).result()
            return plan

        yield executable, note


def test_only_a_shape_with_a_share_of_the_traffic_gets_exact_kernels(native):
    with serving(native) as (_, note):
        lengths = range(20, 60)
        assert len({note(1, length).compiled for _ in range(2 * HOT_RUNS) for length in lengths}) == 1
        plans = [note(1, 33) for _ in range(2 * HOT_RUNS + 1)]
        assert plans[-1].compiled.template.is_exact


def test_batches_far_from_the_example_get_general_kernels_of_their_own(gpu):
    with serving(gpu) as (executable, note):
        lone, draw = note(1, 30).compiled, random.Random(0)
        batches = [(draw.randint(12, 16), draw.randint(100, 140)) for _ in range(3 * HOT_RUNS)]
        first, *others, last = (note(*shape, is_batch=True).compiled for shape in batches)
        assert {*others} == {first, last}
        assert first is lone is note(1, 40).compiled
        assert not last.template.is_exact
        assert [step.kernel for step in last.template.steps] != [step.kernel for step in lone.template.steps]
        feeds = {"x": noise(9, 77, WIDTH)}
        assert executable.plan([feeds["x"]]).compiled is last
        assert_close(run(executable, feeds), reference(attention_layers(1))(feeds))
