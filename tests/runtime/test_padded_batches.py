"""Requests of different lengths share a run, and each gets what it would get alone."""

from contextlib import closing

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import clinfer
from clinfer_server.runtime import Engine, Settings, slice_over
from tests import onnx_text
from tests.opencl.harness import noise
from tests.runtime.test_batches import BATCHED, together
from tests.runtime.test_scheduling import busy, counts
from tests.text_encoder import text_encoder, texts


@pytest.fixture(scope="module")
def encoder():
    with closing(Engine(Settings(backends=("opencl",)))) as engine:
        engine.load("n", text_encoder(), BATCHED)
        assert together(engine, texts(3, 9, 1, 5)) == 4
        yield engine


def test_a_text_that_its_own_mask_hides_attends_to_its_own_tokens(encoder):
    requests = texts(4, 7, 2)
    requests[0]["mask"][:] = 0
    requests[1]["mask"][:, 3:] = 0
    assert together(encoder, requests) == 3


def test_a_bad_text_fails_alone(encoder):
    good, bad = texts(4, 7)
    bad["ids"][0, -1] = 10**6
    with busy(encoder) as queue:
        served, failed = queue(good), queue(bad)
    assert_allclose(served.result()["tokens"], encoder.enqueue("n", good)["tokens"], atol=1e-5)
    with pytest.raises(clinfer.InvalidArgumentError):
        failed.result()


def test_an_imported_output_gets_no_padding(encoder):
    short, long = texts(3, 8)
    expected, before = encoder.enqueue("n", short)["tokens"], counts(encoder).batches
    result = np.zeros_like(expected)
    with busy(encoder) as queue:
        queue(long), queue(short, {"tokens": slice_over(result)})
    assert_allclose(result, expected, atol=1e-5)
    assert counts(encoder).batches == before + 1


def test_the_padded_graph_shares_the_weights(encoder):
    table = onnx.load_from_string(text_encoder()).graph.initializer[0]
    assert table.ByteSize() < counts(encoder).device_bytes < 2 * table.ByteSize()


@pytest.mark.parametrize("backend", ["opencl", "cpu"])
def test_audio_is_cut_to_the_length_that_its_strides_leave(backend):
    text = """g (float[N, 1, T] x) => (y, last) {
        c = Conv<strides = [2], pads = [1, 1]>(x, filters) n = InstanceNormalization(c, scale, scale)
        p = MaxPool<kernel_shape = [3]>(n) t = Transpose<perm = [2, 0, 1]>(p)
        y, last = GRU<hidden_size = 3, direction = "bidirectional">(t, w, r)
    }"""
    weights = {"filters": noise(4, 1, 3), "scale": noise(4), "w": noise(2, 9, 4), "r": noise(2, 9, 3)}
    with closing(Engine(Settings(backends=(backend,)))) as engine:
        engine.load("n", onnx_text.parse(text, **weights).SerializeToString(), BATCHED)
        requests = [{"x": noise(rows, 1, length)} for rows, length in ((1, 20), (2, 7), (1, 13))]
        requests[0]["x"][0, 0, -1] = np.nan
        assert together(engine, requests) == 3


@pytest.mark.parametrize(
    ("nodes", "disabled", "joined"),
    [("y = Neg(x)", "", 3), ("y = Neg(x)", "padded_batches", 2), ("y = DFT<axis = 1>(x)", "", 2)],
)
def test_without_the_proof_only_equal_lengths_are_joined(monkeypatch, nodes, disabled, joined):
    monkeypatch.setenv("CLINFER_DISABLE", disabled)
    model = onnx_text.parse(f"g (float[N, T, 1] x) => (y) {{ {nodes} }}", 17)
    with closing(Engine(Settings(backends=("cpu",)))) as engine:
        engine.load("n", model.SerializeToString(), BATCHED)
        assert together(engine, [{"x": noise(1, length, 1)} for length in (4, 6, 4)]) == joined


def test_a_network_says_where_its_length_is_or_why_it_has_none(runtime):
    def info(nodes):
        model = onnx_text.parse(f"g (float[N, T, 1] x) => (y) {{ {nodes} }}", 17)
        return runtime.validate_network(model.SerializeToString())

    padded, refused = info("y = Softmax<axis = 1>(x)"), info("y = DFT<axis = 1>(x)")
    assert (padded.length_axes, padded.unpadded_reason, refused.length_axes) == ({"x": 1}, "", {})
    assert refused.unpadded_reason.endswith("(DFT) would read the padding of 'x'")
