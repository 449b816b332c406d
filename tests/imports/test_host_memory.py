"""Importing memfds on drivers that copy USE_HOST_PTR memory, and what `zero_copy` then says."""

import mmap

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.runtime.models import event_names
from tests.servers import run_script

PAGE = mmap.PAGESIZE
IS_IN_PLACE = {
    "pocl": lambda offset, size: offset % 128 == 0,
    "intel": lambda offset, size: offset % 128 == 0 and size % 64 == 0,
    "arm": lambda offset, size: offset % PAGE == 0 and size % 64 == 0,
    "broken": lambda offset, size: False,
}


@pytest.mark.parametrize("driver", IS_IN_PLACE)
@settings(max_examples=8)
@given(offset=st.sampled_from([0, 4, 128, PAGE]), size=st.sampled_from([992, 1024, PAGE]))
@example(offset=0, size=1024)
@example(offset=128, size=1024)
@example(offset=0, size=992)
def test_zero_copy_says_what_a_run_does(server_on, driver, offset, size):
    with server_on(driver).connect() as client:
        subtract, memory = client.network("subtract"), client.shared_memory(12 * PAGE)
        everything = memory.tensor((12 * PAGE,), "uint8").array
        a, b, y = (memory.tensor((size,), "uint8", 4 * PAGE * place + offset) for place in range(3))
        ins, outs = subtract.import_inputs({"a": a, "b": b}), subtract.import_outputs({"y": y})
        is_in_place = IS_IN_PLACE[driver](offset, size)
        for imported in (*ins.values(), *outs.values()):
            assert (imported.zero_copy, not imported.reason) == (is_in_place, is_in_place)
        for seed in range(2):
            everything[...] = np.random.default_rng(seed).integers(0, 256, everything.size)
            expected = everything.copy()
            expected[y.offset :][:size] = a.array - b.array
            events = event_names(subtract, lambda: subtract.run(ins, outs))
            assert ("CopyMemGeneric" not in events) == is_in_place
            assert_array_equal(everything, expected)


@pytest.mark.parametrize(
    ("driver", "offset", "size", "reason"),
    [
        ("intel", 0, 992, "a multiple of 64 bytes; this has 992"),
        ("arm", 128, 1024, f"aligned to {PAGE} bytes; this starts 128 bytes past"),
        ("broken", 0, 1024, "the driver keeps a copy"),
    ],
)
def test_the_reason_names_the_rule(client, subtract, offset, size, reason):
    tensor = client.shared_memory(PAGE).tensor((size,), "uint8", offset)
    assert reason in subtract.import_inputs({"a": tensor})["a"].reason


@pytest.mark.parametrize("driver", ["arm"])
def test_an_arm_import_may_be_an_input_twice_and_the_output(client, subtract):
    x, other = (client.shared_tensor((PAGE,), "uint8") for _ in range(2))
    x.array[...], other.array[...] = 7, 2
    subtract.run({"a": x, "b": other}, {"y": x})
    assert (x.array == 5).all()
    subtract.run({"a": x, "b": x}, {"y": other})
    assert not other.array.any()


def test_working_memory_needs_no_zero_copy(settings_for, monkeypatch):
    for name, value in settings_for("broken").items():
        monkeypatch.setenv(name, value)
    script = """
import mmap, numpy
from clinfer_server.backends.opencl import OpenCLBackend
importer, memory = OpenCLBackend().importer, numpy.frombuffer(mmap.mmap(-1, 4096))
print(type(importer.import_memory(memory)).__name__, type(importer.working_memory(memory)).__name__)
"""
    assert run_script(script) == ["str Imported"]
