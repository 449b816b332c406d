"""Metrics and profiles count a copy as a copy, whatever the import promised."""

import mmap
from contextlib import closing

import numpy as np
import pytest

from clinfer.descriptions import NetworkOptions
from clinfer_server.backends.opencl.execution.proxy import ImportLocks
from clinfer_server.runtime import Engine, Settings, slice_over
from tests.runtime.models import parse
from tests.runtime.test_scheduling import busy, counts

SUBTRACT = parse("g (float[N, 1024] a, float[N, 1024] b) => (float[N, 1024] y) { y = Sub(a, b) }")
ROW = 4096


@pytest.fixture(scope="module")
def engine():
    with closing(Engine(Settings(backends=("opencl",)))) as engine:
        engine.load("n", SUBTRACT, NetworkOptions(max_batch=128))
        yield engine


def rows(count, value):
    array = np.ndarray((count, 1024), "float32", mmap.mmap(-1, count * ROW))
    array[...] = value
    return array


def imported(engine, a, b, y):
    inputs = engine.import_tensors("n", "input", {"a": slice_over(a), "b": slice_over(b)})
    outputs = engine.import_tensors("n", "output", {"y": slice_over(y)})
    assert all(each.zero_copy for each in (*inputs.values(), *outputs.values()))
    return [{name: each.id for name, each in made.items()} for made in (inputs, outputs)]


def traffic(engine, run):
    """Copies, syncs, and the bytes that were copied and shared."""

    def totals():
        now = counts(engine)
        moves = (now.workloads["opencl", name] for name in ("CopyMemGeneric", "SyncMemGeneric"))
        return np.array([*moves, now.copied_bytes, now.shared_bytes])

    before = totals()
    run()
    return (totals() - before).tolist()


def transfers(engine, run):
    engine.set_profiling("n", True)
    run()
    engine.set_profiling("n", False)
    return [(event.name, *event.nodes) for event in engine.profile("n").events if "Mem" in event.name]


def test_an_import_that_overlaps_another(engine):
    both, y = rows(1, 3), rows(1, 9)
    ins, outs = imported(engine, both, both, y)

    def run():
        assert not engine.enqueue("n", ins, outs, key=outs["y"])["y"].any()

    for _ in range(3):  # the later ones are repeats
        assert traffic(engine, run) == [1, 1, ROW, 2 * ROW]
    assert transfers(engine, run) == [("CopyMemGeneric", "b"), ("SyncMemGeneric", "y")]


def test_an_import_that_another_run_is_using(engine):
    y = rows(1, 0)
    ins, outs = imported(engine, rows(1, 5), rows(1, 3), y)
    other_run = ImportLocks(engine._opencl.context)

    def run():
        assert (engine.enqueue("n", ins, outs, key=outs["y"])["y"] == 2).all()

    assert traffic(engine, run) == [0, 1, 0, 3 * ROW]
    assert other_run.acquire(engine._opencl.import_memory(y))
    assert traffic(engine, run) == [1, 0, ROW, 2 * ROW]
    assert transfers(engine, run) == [("CopyMemGeneric", "y")]
    other_run.release()
    assert traffic(engine, run) == [0, 1, 0, 3 * ROW]


@pytest.mark.parametrize("count", [1, 32], ids=["joined by the host", "gathered by the device"])
def test_a_batch_of_imports(engine, count):
    calls = [imported(engine, rows(count, n), rows(count, 1), rows(count, 0)) for n in (3, 4)]

    def run():
        with busy(engine) as queue:
            futures = [queue(*call) for call in calls]
        assert [future.result()["y"].max() for future in futures] == [2, 3]

    _, syncs, copied_bytes, shared_bytes = traffic(engine, run)
    assert (syncs, shared_bytes) == (0, 0)
    assert copied_bytes >= 6 * count * ROW
