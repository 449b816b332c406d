"""Descriptors, named segments and region slices."""

import fcntl
import itertools
import math
import os
import secrets
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clinfer
from clinfer_server.runtime import Call, RegionSlice, open_segment, slice_in_descriptor, slice_over
from clinfer_server.runtime.memory.regions import map_memfd
from clinfer_server.runtime.request import Request
from tests.runtime.models import scale

FLOAT = np.dtype("float32")


@pytest.fixture
def segment():
    """An input of 1 and 2 at the start, and guard bytes after it."""
    path = Path("/dev/shm", f"clinfer-test-{secrets.token_hex(8)}")
    path.write_bytes(np.float32([1, 2]).tobytes().ljust(8192, b"\xa5"))
    yield path
    path.unlink(missing_ok=True)


def bind(engine, region, owner=None):
    engine.load("n", scale().to_onnx())
    x = engine.import_tensors("n", "input", {"x": RegionSlice(region, 0, FLOAT, (1, 2))}, owner)["x"]
    y = engine.import_tensors("n", "output", {"y": RegionSlice(region, 4096, FLOAT, (1, 2))}, owner)["y"]
    return y, lambda: engine.enqueue("n", {"x": x.id}, {"y": y.id})


def test_only_a_sealed_memfd_is_mapped(segment):
    with os.fdopen(os.memfd_create("test", os.MFD_ALLOW_SEALING)) as memfd:
        os.ftruncate(memfd.fileno(), 64)
        with pytest.raises(clinfer.InvalidArgumentError, match="F_SEAL_SHRINK"):
            map_memfd(memfd.fileno(), 0, 64)
        fcntl.fcntl(memfd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        assert map_memfd(memfd.fileno(), 0, 64).size == 64
        os.ftruncate(memfd.fileno(), 1 << 40)
        with pytest.raises(clinfer.ResourceExhaustedError):
            map_memfd(memfd.fileno(), 0, 64)
    with segment.open("r+b") as file, pytest.raises(clinfer.InvalidArgumentError, match="memfd"):
        map_memfd(file.fileno(), 0, 64)


def test_slots_of_a_large_block_hold_no_descriptor_and_only_their_own_pages():
    memory, process = clinfer.SharedMemory(1 << 30), psutil.Process()
    descriptors, addresses = process.num_fds(), process.memory_info().vms
    offsets = range(4092, memory.size - 8, 1 << 20)
    slots = [slice_in_descriptor(memory.fileno(), offset, FLOAT, (2,)).as_view() for offset in offsets]
    assert process.num_fds() <= descriptors
    assert process.memory_info().vms - addresses < memory.size
    for slot, offset in zip(slots, offsets, strict=True):
        slot.array[...] = offset >> 20
        assert memory.tensor((2,), FLOAT, offset).array.tolist() == [offset >> 20] * 2
    with pytest.raises(clinfer.InvalidArgumentError, match="8 bytes at offset 1073741820 do not fit"):
        slice_in_descriptor(memory.fileno(), memory.size - 4, FLOAT, (2,))


numbers = st.integers(-3, 70) | st.sampled_from([2**31, 2**32, 2**62, 2**63, 2**64 - 4, -(2**63)])


@given(numbers, st.lists(numbers, max_size=3).map(tuple))
def test_a_slice_lies_inside_its_region_or_is_refused(offset, shape):
    memory = np.zeros(64, "uint8")
    try:
        array = RegionSlice(slice_over(memory).region, offset, FLOAT, shape).as_view().array
    except clinfer.InvalidArgumentError:
        assert min(offset, *shape, 0) < 0 or max(shape, default=0) > 70 or offset + 4 * math.prod(shape) > 64
    else:
        array.reshape(-1).view("uint8")[...] = 1
        assert np.flatnonzero(memory).tolist() == list(range(offset, offset + array.nbytes))


def test_named_segments_are_off_by_default_and_never_a_path(segment):
    with pytest.raises(clinfer.PermissionDeniedError, match="--named-shm"):
        open_segment(segment.name, "off")
    for name in ("", "..", "a/b", f"../shm/{segment.name}", "a\0"):
        with pytest.raises(clinfer.InvalidArgumentError, match="one word"):
            open_segment(name, "copy")
    with pytest.raises(clinfer.NotFoundError, match="another container"):
        open_segment(f"{segment.name}-absent", "copy")


def test_a_link_is_not_followed(segment, tmp_path):
    (target := tmp_path / "file").write_bytes(bytes(8))
    segment.unlink()
    segment.symlink_to(target)
    with pytest.raises(clinfer.InvalidArgumentError, match="cannot open"):
        open_segment(segment.name, "copy")


@pytest.mark.parametrize("mode", ["copy", "map"])
def test_a_named_segment_is_read_and_written(engine, segment, mode):
    before = segment.read_bytes()
    imported, run = bind(engine, open_segment(f"/{segment.name}", mode))
    assert ("--named-shm copy" in imported.reason) == (mode == "copy")
    run()
    engine.unload("n")
    assert segment.read_bytes() == before[:4096] + np.float32([2, 4]).tobytes() + before[4104:]


@pytest.mark.parametrize(("columns", "is_quick"), [(1000, True), (300_000, False)])
def test_a_long_copy_leaves_the_thread_that_reads_requests(engine, segment, columns, is_quick):
    x = np.arange(columns, dtype=FLOAT)[None]
    segment.write_bytes(x.tobytes())
    engine.load("n", scale().to_onnx())
    answers = SimpleQueue()
    call = Call("n", {"x": RegionSlice(open_segment(segment.name, "copy"), 0, FLOAT, x.shape)})
    slot = engine.submit(call, answers.put)
    if slot:
        slot.run_once()
    assert bool(slot) == is_quick
    np.testing.assert_array_equal(answers.get(timeout=60)["y"], 2 * x)


@pytest.mark.parametrize("mode", ["copy", "map"])
@pytest.mark.parametrize("size", [0, 4096])
def test_a_segment_that_shrinks_is_an_error(engine, segment, mode, size):
    _, run = bind(engine, open_segment(segment.name, mode))
    os.truncate(segment, size)
    with pytest.raises(clinfer.InvalidArgumentError, match=f"has shrunk.* found {size}"):
        run()
    assert segment.stat().st_size == size


def test_an_unlinked_segment_is_an_error_and_is_let_go(engine, segment):
    _, run = bind(engine, open_segment(segment.name, "copy"))
    content = segment.read_bytes()
    segment.unlink()
    with pytest.raises(clinfer.InvalidArgumentError, match="unlinked"):
        run()
    segment.write_bytes(content)
    _, run = bind(engine, open_segment(segment.name, "copy"))
    assert run()["y"].tolist() == [[2, 4]]
    assert engine.statistics().imports == 2


@pytest.mark.parametrize("mode", ["copy", "map"])
def test_room_for_an_output_of_any_shape(engine, segment, mode):
    engine.load("n", scale().to_onnx())
    room = {"y": RegionSlice(open_segment(segment.name, mode), 64, FLOAT, None, size=12)}
    assert engine.enqueue("n", {"x": np.ones((1, 3), FLOAT)}, room)["y"].shape == (1, 3)
    with pytest.raises(clinfer.InvalidArgumentError, match="expected room for 16 bytes, got 12"):
        engine.enqueue("n", {"x": np.zeros((2, 2), FLOAT)}, room)
    assert segment.read_bytes()[63:77] == b"\xa5" + np.float32([2, 2, 2]).tobytes() + b"\xa5"


def test_each_owner_has_its_own_limit_and_release(engine, segment):
    region = open_segment(segment.name, "map")
    _, bystander = bind(engine, region, "bystander")
    with suppress(clinfer.ResourceExhaustedError):
        for _ in range(20):
            engine.import_tensors("n", "input", {"x": RegionSlice(region, 0, FLOAT, (1, 2))}, "greedy")
    assert engine.statistics().imports == 2 + engine.settings.max_imports
    engine.release("greedy")
    assert engine.statistics().imports == 2
    assert bystander()["y"].tolist() == [[2, 4]]


spans = st.tuples(st.integers(0, 12), st.integers(0, 4))


@given(st.lists(spans, max_size=4), st.lists(spans, min_size=1, max_size=3), st.booleans())
def test_every_overlap_is_found(inputs, outputs, inline):
    memory = np.zeros(16, "uint8")

    def views(spans):
        return {str(n): memory[start : start + size] for n, (start, size) in enumerate(spans)}

    def viewed(arrays):
        return {name: slice_over(array).as_view() for name, array in arrays.items()}

    inputs, outputs = views(inputs), views(outputs)
    request = Request(inputs if inline else viewed(inputs), viewed(outputs))
    if any(np.shares_memory(a, b) for a, b in itertools.combinations(outputs.values(), 2)):
        with pytest.raises(clinfer.InvalidArgumentError, match="overlap"):
            request.overlaps()
    else:
        found = {(output, name) for output, names in request.overlaps().items() for name in names}
        assert found == {(o, i) for o in outputs for i in inputs if np.shares_memory(outputs[o], inputs[i])}
