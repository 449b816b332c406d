"""The workers that read and compile models: what crosses to them and back, their deaths and their ends."""

import logging
import os
import pickle
import signal
import sys
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

import clinfer
from clinfer_server import Runtime
from clinfer_server.backends.opencl import OpenCLBackend
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.protocol import CompileOptions, NodeRefusedError
from clinfer_server.backends.worker import idle_pool
from clinfer_server.backends.worker.compile_pool import CompilePool
from clinfer_server.formats import read_model
from clinfer_server.graph.pages import map_file, mapping_of
from clinfer_server.passes import simplify
from tests.opencl.harness import noise, run, with_target
from tests.runtime.test_workers import is_alive
from tests.servers import wait_until


@pytest.fixture(scope="module")
def pool():
    with closing(CompilePool([__name__])) as made:
        yield made


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    with (tmp_path_factory.mktemp("weights") / "file").open("w+b") as file:
        file.write(np.arange(24, dtype=np.int32))
        return np.frombuffer(map_file(file), np.int32).reshape(2, 3, 4)


def identity(value):
    return value


def fail(error):
    raise error


def dense(size):
    graph = clinfer.Graph()
    graph.output("y", graph.input("x", ("rows", size)) @ (np.eye(size, dtype=np.float32) * 2))
    return graph


@settings(max_examples=30)
@given(arrays.basic_indices((2, 3, 4)), st.booleans())
def test_a_view_of_a_mapped_file_comes_back_as_the_same_memory(pool, mapped, index, transposes):
    view = mapped[index].T if transposes else mapped[index]
    found = pool.call(partial(identity, view))
    assert_array_equal(found, view, strict=True)
    assert mapping_of(found) is mapping_of(view)


def test_a_blank_input_is_not_expanded(pool):
    found = pool.call(partial(identity, np.broadcast_to(np.float32(3), (1 << 20, 1 << 20))))
    assert (found.shape, found.dtype, found[5, 7]) == ((1 << 20, 1 << 20), np.float32, 3)


@given(st.integers(1, 99), st.integers(1, 99))
def test_sizes_keep_their_values_and_are_never_confused_with_others(rows, columns):
    a, b = (ix.Symbol(1, {}) for _ in range(2))
    message = pickle.dumps((b, a, (a.index * b.index + 5) // (a.index + 2) + b.index // 3))
    (b1, a1, first), (b2, a2, second) = pickle.loads(message), pickle.loads(message)
    assert first != second
    assert ix.evaluate(first, {a1: rows, b1: columns}) == (rows * columns + 5) // (rows + 2) + columns // 3
    assert ix.evaluate(second, {a2: columns, b2: rows}) == (rows * columns + 5) // (columns + 2) + rows // 3


def test_errors_keep_their_meaning_and_their_worker(pool, monkeypatch):
    monkeypatch.setattr(idle_pool, "_IDLE_SECONDS", 600)
    worker = pool.call(os.getpid)
    with pytest.raises(NodeRefusedError, match=r"^node 'n': too odd$") as refusal:
        pool.call(partial(fail, NodeRefusedError("n", "too odd")))
    assert (refusal.value.node, refusal.value.reason) == ("n", "too odd")
    with pytest.raises(clinfer.ResourceExhaustedError, match="too little memory"):
        pool.call(partial(fail, MemoryError()))
    with pytest.raises(RuntimeError, match=r"(?s)in fail.*KeyError: 'a fault'"):
        pool.call(partial(fail, KeyError("a fault")))
    assert pool.call(os.getpid) == worker
    assert psutil.Process(worker).nice() > psutil.Process().nice()


def test_a_workers_warning_is_logged_in_the_server(pool, caplog):
    pool.call(partial(logging.getLogger("clinfer_server.test").warning, "%d%% of it", 50))
    assert caplog.record_tuples == [("clinfer_server.test", logging.WARNING, "50% of it")]


def echo(channel):
    channel.send("ready")
    channel.write(channel.receive())


@pytest.mark.parametrize(
    ("number", "error"),
    [(signal.SIGKILL, clinfer.ResourceExhaustedError), (signal.SIGSEGV, clinfer.InternalError)],
)
def test_a_crash_fails_only_its_own_job(pool, number, error):
    sent, received = np.arange(1 << 20).view(np.uint8), np.empty(8 << 20, np.uint8)
    with pool.conversation(echo) as other:
        assert other.receive() == "ready"
        with pytest.raises(error, match="compile worker"):
            pool.call(partial(signal.raise_signal, number))
        other.send(sent)
        other.read_into(received)
    assert_array_equal(received, sent)


def test_a_job_that_its_caller_gives_up_leaves_nothing_for_the_next(pool):
    with pytest.raises(KeyError), pool.conversation(echo):
        raise KeyError
    assert pool.call(partial(identity, 7)) == 7


def test_an_idle_worker_ends(pool, monkeypatch):
    monkeypatch.setattr(idle_pool, "_IDLE_SECONDS", 0)
    worker = pool.call(os.getpid)
    wait_until(lambda: not psutil.pid_exists(worker))
    assert pool.call(os.getpid) != worker


def test_a_worker_that_is_killed_while_idle_fails_no_job(pool, monkeypatch):
    monkeypatch.setattr(idle_pool, "_IDLE_SECONDS", 600)
    (worker := psutil.Process(pool.call(os.getpid))).kill()
    wait_until(lambda: not is_alive(worker))
    assert pool.call(os.getpid) != worker.pid


class KilledWhilePacking(GpuTarget):
    def write_kernel(self, spec, variant):
        kernel = super().write_kernel(spec, variant)
        for constant in (tensor for tensor in kernel.tensors if isinstance(tensor, Constant)):
            constant.make = partial(signal.raise_signal, signal.SIGKILL)
        return kernel


def test_a_worker_that_dies_while_packing_leaves_no_weights_behind():
    graph, options, x = simplify(read_model(dense(64).to_onnx())), CompileOptions(), noise(2, 64)
    with closing(OpenCLBackend(portable=True)) as backend:
        faulty = with_target(backend, KilledWhilePacking(backend.target.hardware, costs=backend.target.costs))
        with (
            closing(faulty.prepare(graph, options)) as first,
            closing(backend.prepare(graph, options)) as second,
        ):
            with pytest.raises(clinfer.ResourceExhaustedError, match="compile worker was killed"):
                first.plan([x])
            assert_array_equal(run(second, {"x": x})["y"], x * 2)


def test_a_load_and_a_new_shape_run_no_lowering_in_this_process():
    called = set()
    with Runtime(backends=["opencl"]) as runtime:
        sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
        try:
            network = runtime.load_network(dense(64))
            assert network.run({"x": np.ones((0, 64), np.float32)})["y"].shape == (0, 64)
        finally:
            sys.setprofile(None)
    assert "_compile" in called
    assert not called & {"read_onnx", "simplify", "prove", "lower", "fuse", "generate", "packed"}


def test_a_relative_path_and_a_cache_that_cannot_be_written(tmp_path, monkeypatch, caplog):
    (tmp_path / "model.onnx").write_bytes(dense(64).to_onnx())
    (tmp_path / "file").touch()
    with Runtime(cache_dir=tmp_path / "file" / "cache", backends=["reference"]) as runtime:
        monkeypatch.chdir(tmp_path)
        assert (runtime.load_network("model.onnx").run({"x": np.ones((1, 64), np.float32)})["y"] == 2).all()
    assert "the weights stay in host memory too" in caplog.text
