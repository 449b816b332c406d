"""Once a network is ready, its ordinary requests compile nothing."""

import numpy as np
import pytest

from clinfer import UnsupportedError
from clinfer_server import Runtime
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.formats import read_model
from clinfer_server.graph.caches import find_caches
from clinfer_server.runtime.specialiser import HOT_RUNS
from tests.onnx_text import parse
from tests.opencl.harness import assert_close, noise, reference
from tests.runtime.decoders import WIDTH, decoder, request


@pytest.fixture(scope="module")
def opencl():
    with Runtime(backends=["opencl"]) as runtime:
        yield runtime


@pytest.fixture
def compiles(monkeypatch):
    """The inputs' shapes for each compile that has begun."""
    begun, real = [], OpenCLExecutable._compile

    def noting(self, inputs, *arguments, **options):
        begun.append([array.shape for array in inputs])
        return real(self, inputs, *arguments, **options)

    monkeypatch.setattr(OpenCLExecutable, "_compile", noting)
    return begun


def generations(model):
    for batch, prompt in (1, 1), (1, 7), (3, 2), (2, 150):
        yield request(model, batch, prompt, 0)
        yield from (request(model, batch, 1, past) for past in range(prompt, prompt + 3))


@pytest.mark.parametrize(
    "options",
    [
        {"sizes": ("B", "S", "P", '"P + 1"', WIDTH)},
        {"sizes": ("B", "S", "P", "T", "D")},
        {"sizes": ("?", "?", "?", "?", WIDTH)},
        {"merged": True},
    ],
)
def test_a_decoder_is_ready_for_prompts_and_steps(opencl, compiles, options):
    model = decoder(**options)
    net, expected = opencl.load_network(model), reference(model)
    assert len(compiles) == 2
    for feeds in generations(model):
        assert_close(net.run(feeds), expected(feeds))
    assert len(compiles) == 2


def test_a_decoder_is_ready_with_a_sliding_cache_that_is_longer_than_any_guess(opencl, compiles):
    model = parse(
        """g (float[B, S, 64] x, int64[B, T] mask, float[B, 1, W, 16] k0, float[B, 1, W, 16] v0,
              float[B, 1, P, 16] k1, float[B, 1, P, 16] v1)
           => (float[] y, float[] k2, float[] v2, float[] k3, float[] v3) {
            count = ReduceSum <keepdims = 0> (mask, axis); wide = Sub(count, one); last = Cast <to = 6> (wide)
            shape = Shape(mask); length = Gather(shape, one); total = Cast <to = 6> (length)
            a, k2, v2 = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1,
                local_window_size = 600, sliding_window_cache = 1> (x, "", "", k0, v0, last, total)
            b = Concat <axis = 2> (a, a)
            y, k3, v3 = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1>
                (b, "", "", k1, v1, last, total)
        }""",
        axis=np.array([1]),
        one=np.int64(1),
    ).SerializeToString()
    net, expected = opencl.load_network(model), reference(model)
    compiles.clear()
    caches = {name: np.zeros((1, 1, 0 if "1" in name else 640, 16), "f") for name in ("k0", "v0", "k1", "v1")}
    for new, total in (7, 7), (1, 8), (1, 9):
        feeds = caches | {"x": noise(1, new, 64, seed=total), "mask": np.ones((1, total), np.int64)}
        outputs = net.run(feeds)
        assert_close({"y": outputs["y"]}, {"y": expected(feeds)["y"]})
        caches = dict(zip(caches, (outputs[name] for name in ("k2", "v2", "k3", "v3")), strict=True))
    assert not compiles


def test_a_branch_takes_any_sizes_for_the_inputs_that_it_leaves_unused(opencl, compiles):
    model = decoder(merged=True)
    net = opencl.load_network(model)
    feeds = request(model, 2, 5, 0)
    placeholders = {"old0": noise(1, 1, WIDTH), "old1": noise(2, 3, WIDTH)}
    assert_close(net.run(feeds | placeholders), reference(model)(feeds))
    assert len(compiles) == 2


@pytest.mark.parametrize("merged", [False, True])
def test_listed_shapes_leave_a_decoder_ready_for_the_next_step(opencl, compiles, merged):
    model = decoder(merged=merged)
    listed = [{name: x.shape for name, x in request(model, 1, *each).items()} for each in ((5, 0), (1, 5))]
    net = opencl.load_network(model, shapes=listed)
    assert len(compiles) == 4
    for feeds in (request(model, 1, 5, 0), request(model, 1, 1, 5), *generations(model)):
        assert_close(net.run(feeds), reference(model)(feeds))
    assert len(compiles) == 4


def test_the_background_compiler_does_not_follow_a_growing_cache(compiles):
    model = decoder(merged=True)
    with Runtime(backends=["opencl"], portable=True) as runtime:
        net = runtime.load_network(model)
        for feeds in [request(model, 1, 1, past) for past in (1, 2, 3)] * (HOT_RUNS + 1):
            net.run(feeds)
        for past in (0, *range(20_000, 20_001 + HOT_RUNS)):
            feeds = request(model, 1, 1, past)
            with net.bind({name: x.shape for name, x in feeds.items()}) as io:
                for name, array in feeds.items():
                    io.inputs[name][...] = array
                io.run()
        assert not runtime.statistics().specialising
    assert len(compiles) == 2


def test_each_branch_is_compiled_with_a_state_that_fits_the_batch(opencl, compiles):
    model = parse(
        """g (float[?, ?] x, float[2, ?, 4] state, int64 rate) => (float[] y) {
            is_high = Equal(rate, high); mean = ReduceMean(x, one); mixed = Add(state, mean)
            y = If <then_branch = a () => (float[] t) { t = Tanh(mixed) },
                    else_branch = b () => (float[] e) { e = Neg(mixed) }> (is_high)
        }""",
        high=np.int64(16000),
        one=np.array([1]),
    ).SerializeToString()
    net = opencl.load_network(model)
    for rows, length, rate in (1, 576, 16000), (1, 288, 8000), (3, 256, 8000):
        feeds = {"x": noise(rows, length), "state": noise(2, rows, 4), "rate": np.array(rate)}
        assert_close(net.run(feeds), reference(model)(feeds))
    assert len(compiles) == 2


def test_a_branch_that_no_backend_runs_fails_only_its_own_requests(opencl):
    model = parse(
        """g (bool plain, float[2] x) => (float[2] y) {
            y = If <then_branch = a () => (float[2] t) { t = Neg(x) },
                    else_branch = b () => (float[2] e) { n = Not(plain); e = Dropout(x, half, n) }> (plain)
        }""",
        half=np.float32(0.5),
    )
    net, x = opencl.load_network(model.SerializeToString()), noise(2)
    assert_close(net.run({"plain": np.array(True), "x": x}), {"y": -x})
    with pytest.raises(UnsupportedError, match="training"):
        net.run({"plain": np.array(False), "x": x})


def test_sizes_that_only_the_weights_tell_are_solved_for(opencl, compiles, caplog):
    model = parse(
        "g (float[B, C, L] x) => (float[] y) { t = Conv <strides = [2]> (x, w); y = Add(t, positions) }",
        w=noise(4, 5, 2),
        positions=noise(4, 150),
    ).SerializeToString()
    net, feeds = opencl.load_network(model), {"x": noise(2, 5, 300)}
    compiles.clear()
    assert_close(net.run(feeds), reference(model)(feeds))
    assert not compiles
    assert not caplog.records


def test_a_cache_is_told_from_other_inputs_by_how_it_flows():
    caches = find_caches(read_model(decoder(merged=True)))
    assert {name: cache.axis for name, cache in caches.by_input.items()} == {"old0": 1, "old1": 1}
    assert (caches.tokens, caches.switches) == ({"a"}, {"c": True})
    fixed_context = decoder(sizes=("B", "S", 4, "T", WIDTH))
    assert not find_caches(read_model(fixed_context)).by_input
