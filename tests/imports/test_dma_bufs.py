"""Tensors in dma-bufs: imported where the driver can, copied elsewhere, and never a danger to the server."""

import mmap
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from tests.runtime.models import parse
from tests.servers import environment, wait_until

PAGE = mmap.PAGESIZE
ONES = np.ones(PAGE, np.uint8)
each_driver = pytest.mark.parametrize("driver", ["pocl", "arm", "intel", "broken"])


def tensor_in(descriptor, size=PAGE, offset=0):
    return clinfer.DmaBuf(descriptor).tensor((size,), "uint8", offset)


@pytest.mark.parametrize(
    ("driver", "size", "offset", "reason"),
    [
        ("pocl", 992, 3, "no extension"),
        ("arm", 992, 0, ""),
        ("arm", 992, PAGE, "at the start"),
        ("arm", 256, 0, "up to 256 elements"),
        ("intel", 992, 0, ""),
        ("intel", 992, PAGE + 128, ""),
        ("intel", 992, 4, "aligned to 128"),
        ("intel", 0, 0, "up to 256 elements"),
        ("broken", 992, 0, "read other bytes"),
    ],
)
def test_each_frame_is_read_and_written(subtract, new_dma_buf, size, offset, reason):
    (source, frame), (target, result) = new_dma_buf(2), new_dma_buf(2)
    ins = subtract.import_inputs({"a": tensor_in(source, size, offset)})
    outs = subtract.import_outputs({"y": tensor_in(target, size, offset)})
    for imported in (ins["a"], outs["y"]):
        assert imported.zero_copy == (not reason)
        assert reason in imported.reason
    ins |= subtract.import_inputs({"b": (ones := clinfer.Client.shared_tensor((size,), "uint8"))})
    ones.array[...] = 1
    for _ in range(3):
        frame += 3
        expected = result.copy()
        expected[offset:][:size] = frame[offset:][:size] - 1
        with subtract.profile() as profile:
            subtract.run(ins, outs)
        assert_array_equal(result, expected)
        copies = [event.name for event in profile.events].count("CopyMemGeneric")
        assert copies == 2 * bool(reason) + (not ins["b"].zero_copy)


@pytest.mark.parametrize("driver", ["broken"])
def test_zeros_do_not_vouch_for_a_driver(subtract, new_dma_buf):
    (source, frame), (target, result) = new_dma_buf(1), new_dma_buf(1)
    frame[...] = result[...] = 0
    ins, outs = (
        subtract.import_inputs({"a": tensor_in(source)}),
        subtract.import_outputs({"y": tensor_in(target)}),
    )
    for value in (0, 9, 20):
        frame[...] = value
        subtract.run(ins | {"b": ONES}, outs)
        assert_array_equal(result, frame - 1)


@each_driver
@pytest.mark.parametrize(("b_at", "y_at"), [(PAGE, 2 * PAGE), (0, 0), (PAGE, 128)])
def test_a_request_may_have_several_tensors_in_one_dma_buf(subtract, new_dma_buf, b_at, y_at):
    descriptor, contents = new_dma_buf(3)
    expected = contents.copy()
    expected[y_at:][:PAGE] = contents[:PAGE] - contents[b_at:][:PAGE]
    a, b, y = (tensor_in(descriptor, offset=offset) for offset in (0, b_at, y_at))
    subtract.run({"a": a, "b": b}, {"y": y})
    assert_array_equal(contents, expected)


@pytest.mark.parametrize("driver", ["intel"])
def test_the_host_reads_it_for_a_worker_and_for_an_output_that_is_an_input(client, new_dma_buf):
    model = parse("g (uint8[N] a) => (uint8[N] y, uint8[N] a) { y = Add(a, a) }")
    network = client.load_network(model, name="on-cpu", backends=["cpu"])
    descriptor, frame = new_dma_buf(1)
    ins = network.import_inputs({"a": tensor_in(descriptor)})
    assert "worker" in ins["a"].reason
    for _ in range(2):
        frame += 1
        outputs = network.run(ins)
        assert_array_equal(outputs["y"], frame * 2)
        assert_array_equal(outputs["a"], frame)
    network.unload()


@each_driver
def test_a_read_only_dma_buf_is_only_an_input(subtract, new_dma_buf):
    descriptor, frame = new_dma_buf(1, stand_in=True)
    with Path(f"/proc/self/fd/{descriptor}").open("rb") as file:
        tensor = tensor_in(file.fileno())
    assert_array_equal(subtract.run({"a": tensor, "b": ONES})["y"], frame - 1)
    with pytest.raises(clinfer.InvalidArgumentError, match="needs writable memory"):
        subtract.import_outputs({"y": tensor})
    with pytest.raises(clinfer.InvalidArgumentError, match="needs writable memory"):
        subtract.run({"a": ONES, "b": ONES}, {"y": tensor})


@pytest.mark.parametrize("driver", ["pocl"])
def test_pages_that_the_exporter_takes_away_fail_only_the_request(subtract, new_dma_buf):
    descriptor, _ = new_dma_buf(1, stand_in=True)
    ins, outs = (
        subtract.import_inputs({"a": tensor_in(descriptor)}),
        subtract.import_outputs({"y": tensor_in(descriptor)}),
    )
    os.ftruncate(descriptor, 0)
    with pytest.raises(clinfer.InvalidArgumentError, match="cannot read the dma-buf"):
        subtract.run(ins | {"b": ONES})
    with pytest.raises(clinfer.InvalidArgumentError, match="cannot write the dma-buf"):
        subtract.run({"a": ONES, "b": ONES}, outs)
    assert not subtract.run({"a": ONES, "b": ONES})["y"].any()


@pytest.mark.parametrize("driver", ["pocl", "intel"])
def test_a_request_waits_for_fences_until_its_deadline(subtract, new_dma_buf):
    """An input waits only for a device that writes it. The mode stands for the fences."""
    descriptor, frame = new_dma_buf(1, stand_in=True)
    os.fchmod(descriptor, stat.S_ISVTX)
    ins, outs = (
        subtract.import_inputs({"a": tensor_in(descriptor)}) | {"b": ONES},
        subtract.import_outputs({"y": tensor_in(descriptor)}),
    )
    with pytest.raises(clinfer.DeadlineExceededError):
        subtract.run(ins, timeout=0.05)
    os.fchmod(descriptor, stat.S_ISUID)
    assert_array_equal(subtract.run(ins)["y"], frame - 1)
    before = frame.copy()
    with pytest.raises(clinfer.DeadlineExceededError):
        subtract.run({"a": ONES, "b": ONES}, outs, timeout=0.05)
    subtract.clear_imported(outs)
    assert_array_equal(frame, before)


@pytest.mark.parametrize("driver", ["pocl"])
def test_other_descriptors_are_refused(subtract, new_dma_buf, tmp_path):
    with (tmp_path / "dmabuf").open("w+b") as file, os.fdopen(os.memfd_create("dmabuf"), "r+b") as memfd:
        for other, cause in ((file, "not a plain memfd or a dma-buf"), (memfd, "not sealed")):
            other.truncate(PAGE)
            with pytest.raises(clinfer.InvalidArgumentError, match=cause):
                subtract.import_inputs({"a": tensor_in(other.fileno())})
        with pytest.raises(clinfer.InvalidArgumentError, match="cannot synchronise"):
            clinfer.DmaBuf(memfd.fileno()).cpu_access().__enter__()
    for wrong in (-1, "3", 1 << 40):
        with pytest.raises(clinfer.InvalidArgumentError, match="cannot map descriptor"):
            clinfer.DmaBuf(wrong)
    tensor = tensor_in(new_dma_buf(1)[0])
    with pytest.raises(clinfer.InvalidArgumentError, match="do not fit"):
        subtract.import_inputs({"a": clinfer.SharedTensor(tensor.memory, 1, tensor.array)})


@each_driver
def test_nothing_of_a_dma_buf_is_left_after_its_imports(server_on, driver, new_dma_buf):
    server = server_on(driver)
    process = Path(f"/proc/{server.process.pid}")

    def held():
        """A descriptor may close while the links are listed, which `ls` passes over."""
        links = subprocess.run(["ls", "-l", process / "fd"], capture_output=True, text=True).stdout
        text = links + (process / "maps").read_text()
        return sum(map(text.count, ("memfd:dma-buf", "/dmabuf:", "clinfer-staging")))

    with server.connect() as client:
        subtract, descriptor = client.network("subtract"), new_dma_buf(2)[0]
        ins = subtract.import_inputs({"a": tensor_in(descriptor), "b": tensor_in(descriptor, offset=PAGE)})
        subtract.run(ins, {"y": tensor_in(new_dma_buf(1)[0])})
        assert held()
    wait_until(lambda: not held())


@pytest.mark.parametrize("driver", ["intel"])
def test_a_runtime_in_process(settings_for, driver, new_dma_buf):
    descriptors = [new_dma_buf(1, stand_in=not index)[0] for index in range(3)]
    command = [sys.executable, "-m", "tests.imports.in_process", *map(str, descriptors)]
    subprocess.run(command, env=environment(**settings_for(driver)), pass_fds=descriptors, check=True)
