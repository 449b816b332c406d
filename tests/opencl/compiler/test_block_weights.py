"""Weights of 2, 4 and 8 bits in blocks are right, and stay packed on the device."""

from contextlib import closing

import numpy as np
import pytest
from numpy.linalg import norm

import clinfer
from clinfer_server import Runtime
from clinfer_server.backends.protocol import CompileOptions
from clinfer_server.formats import read_model
from clinfer_server.passes import simplify
from tests.opencl.block_models import INT4, UINT4, BlockModel
from tests.opencl.harness import assert_close, is_cpu, prepare, reference, run, with_target
from tests.opencl.targets.gpu_cases import methods
from tests.passes.padded_runs import PaddedBatch

MICROSOFT = {"domain": "com.microsoft"}


def check(backend, model, *row_counts, tolerance=1e-5, **options):
    """The first count is the example that the kernels are made for."""
    expected = reference(model.to_onnx())
    with prepare(backend, model.to_onnx(), **options) as executable:
        for rows in row_counts:
            feeds = model.feeds(rows)
            assert_close(run(executable, feeds), expected(feeds), tolerance)


@pytest.mark.parametrize("row_counts", [(1, 2, 7), (13, 1, 300)])
def test_matmul_n_bits(backend, row_counts):
    model = BlockModel()
    model.matmul(320, 40, bias=True, g_idx=np.arange(320, dtype=np.int32) // 32)
    model.matmul(75, 19, 16, zeros="packed")
    model.matmul(200, 33, 128, zeros="float")
    model.matmul(90, 16, 32, bits=2, zeros="packed")
    model.matmul(64, 1, 64, bits=8, zeros="packed", x=model.input(2, "rows", 64))
    model.matmul(2304, 16, 64)
    check(backend, model, *row_counts)


def in_int8(level):
    model = BlockModel()
    model.matmul(96, 40, bias=True, accuracy_level=level)
    model.matmul(80, 19, 16, zeros="packed", accuracy_level=level)
    model.matmul(192, 16, 128, bits=8, zeros="packed", accuracy_level=level)
    model.matmul(64, 5, 32, bits=2, accuracy_level=level)
    model.matmul(32, 1, 32, bits=8, zeros="packed", accuracy_level=level)
    return model


@pytest.mark.parametrize("width", [8, 16])
def test_int8_activations(native, width):
    """Whole numbers up to 127 survive the rounding. Others suffer no more from it than in ONNX Runtime."""
    if not is_cpu(native):
        pytest.skip("only a CPU rounds the activations")
    backend = with_target(native, vector_width=width, features=frozenset({"avx2"}))
    model, exact = in_int8(4), reference(in_int8(0).to_onnx())
    with prepare(backend, model.to_onnx()) as executable:
        assert methods(executable, model.feeds(1)).count("4-bit blocks, int8") == 2
        for rows in (1, 2, 7, 197):
            feeds = {name: np.clip(np.rint(x * 99), -127, 127) for name, x in model.feeds(rows).items()}
            for x in feeds.values():
                x[:, ::16] = 127
                x[1:2], x[2:3] = 0, -127
            assert_close(run(executable, feeds), exact(feeds), 1e-5)
        feeds = model.feeds(50)
        found, theirs, expected = run(executable, feeds), reference(model.to_onnx())(feeds), exact(feeds)
        for name in executable.graph.outputs[:2]:
            assert norm(found[name] - expected[name]) < 1.1 * norm(theirs[name] - expected[name])
        feeds["x0"][3, 40] = np.nan
        is_nan = np.isnan(run(executable, feeds)[executable.graph.outputs[0]])
        assert is_nan[3].all()
        assert is_nan.sum() == 40


def test_float16_and_a_vector(backend):
    model = BlockModel()
    model.matmul(96, 24, zeros="packed", bias=True, dtype=np.float16)
    model.matmul(32, 8, bits=8, x=model.input(32))
    check(backend, model, 5, 1, tolerance=2e-3)


def test_dequantised_constants(backend):
    model = BlockModel()
    x, ids = model.input("rows", 45), model.input("rows", 2, dtype=np.int64, values=(-21, 21))
    model.output("MatMul", x, model.dequantised(INT4, (45, 21), 0, 16))
    model.output("MatMul", x, model.dequantised(np.int8, (45, 21), 0, 7, zeros=True))
    model.output("MatMul", x, model.dequantised(UINT4, (45, 21), 1, zeros=True))
    model.output("MatMul", x, model.dequantised(INT4, (45, 5), 1, 2, zeros=True))
    model.output("Gemm", x, model.dequantised(UINT4, (21, 45), 1, 32, zeros=True), transB=1)
    model.output("Gather", model.dequantised(INT4, (21, 45), 1, 16, zeros=True), ids)
    model.output("Add", x, model.dequantised(INT4, (3, 1, 45), None, zeros=True))
    check(backend, model, 9, 1)


def gather(model, ids, data, scales, *zeros, **attributes):
    return model.output("GatherBlockQuantized", data, ids, scales, *zeros, **MICROSOFT, **attributes)


def test_gather_block_quantized(backend):
    model = BlockModel()
    ids = model.input("rows", 3, dtype=np.int64, values=(-24, 24))
    gather(model, ids, model.bytes(20, 24), model.scales(20, 3), block_size=16)
    gather(model, ids, model.bytes(20, 24), model.scales(20, 3), model.bytes(20, 2), block_size=16)
    gather(model, ids, model.bytes(20, 24), model.scales(20, 3), model.bytes(20, 1), block_size=32, bits=2)
    gather(model, ids, model.bytes(20, 2, 40), model.scales(20, 2, 2), block_size=32, bits=8, quantize_axis=2)
    gather(
        model, ids, model.codes(INT4, 20, 35), model.scales(20, 3), model.codes(INT4, 20, 3), block_size=16
    )
    gather(
        model,
        ids,
        model.codes(UINT4, 35, 20),
        model.scales(3, 20),
        block_size=16,
        gather_axis=1,
        quantize_axis=0,
    )
    check(backend, model, 11, 1)


def tied_embedding(vocabulary, width):
    """As ONNX Runtime's builder of decoders writes it."""
    model = BlockModel()
    codes, scales = (
        model.constant(model.bytes(vocabulary, width // 32, 16)),
        model.constant(model.scales(vocabulary, width // 32)),
    )
    table = model.node("Reshape", codes, np.array([vocabulary, width // 2]))
    x = gather(
        model,
        model.input("rows", "length", dtype=np.int64, values=(0, vocabulary)),
        table,
        scales,
        block_size=32,
    )
    model.output("MatMulNBits", x, codes, scales, K=width, N=vocabulary, block_size=32, **MICROSOFT)
    return model


def test_shapes_are_inferred():
    graph = simplify(read_model(tied_embedding(100, 64).to_onnx()))
    assert [graph.tensors[name].shape for name in graph.outputs] == [
        ("rows", "length", 64),
        ("rows", "length", 100),
    ]


def test_texts_of_different_lengths_share_a_run(native):
    model = tied_embedding(100, 64)
    requests = [model.feeds(2, 3), model.feeds(1, 7)]
    batch = PaddedBatch(simplify(read_model(model.to_onnx())), requests)
    with closing(native.prepare(batch.graph, CompileOptions())) as executable:
        results = batch.split(run(executable, batch.inputs))
    for found, expected in zip(results, map(reference(model.to_onnx()), requests), strict=True):
        assert_close(found, expected, 1e-5)


def weight_bytes(backend, model, rows):
    with prepare(backend, model.to_onnx()) as executable:
        feeds = model.feeds(rows)
        info = executable.describe([feeds[name] for name in executable.graph.inputs])
    assert info.arena_bytes < 100_000
    return info.weight_bytes


@pytest.mark.parametrize("rows", [1, 9])
def test_weights_stay_packed(backend, rows):
    n_bits, qdq = BlockModel(), BlockModel()
    n_bits.matmul(512, 256, accuracy_level=4)
    weights = qdq.node("Transpose", qdq.dequantised(INT4, (256, 512), 1, 32))
    qdq.output("MatMul", qdq.input("rows", 512), weights)
    codes, scales = 512 * 256 // 2, 512 * 256 // 32 * 4
    assert weight_bytes(backend, n_bits, rows) == weight_bytes(backend, qdq, rows) == codes + scales
    assert weight_bytes(backend, tied_embedding(1024, 128), rows) == codes + scales


def test_a_reordering_g_idx_is_left_to_the_next_backend():
    model = BlockModel()
    model.matmul(64, 8, g_idx=np.arange(64, dtype=np.int32) % 2)
    feeds = model.feeds(3)
    with Runtime(backends=["opencl", "cpu"]) as runtime:
        assert_close(
            dict(runtime.load_network(model.to_onnx()).run(feeds)), reference(model.to_onnx())(feeds)
        )


def test_weights_that_do_not_fit_their_attributes_are_refused(native):
    model = BlockModel()
    model.matmul(64, 8, N=9)
    with (
        prepare(native, model.to_onnx()) as executable,
        pytest.raises(clinfer.Error, match="9 x 32 elements"),
    ):
        run(executable, model.feeds(1))
