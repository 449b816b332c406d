"""Which device is used when some do not work, and what is said about those."""

import json
import os
import re
from typing import NamedTuple

import platformdirs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from clinfer.errors import DeviceError, Error, NotFoundError
from clinfer_server.backends.opencl.device.diagnosis import diagnose, gpu_cures
from clinfer_server.backends.opencl.device.discovery import Device, Listing, candidates
from clinfer_server.backends.opencl.device.messages import excerpt
from clinfer_server.backends.opencl.execution.device_choice import first_working
from tests.serving.models import X, Y, relu

MODELS = [
    ("AMD Radeon RX 6800 (radeonsi, navi21)", "gpu"),
    ("Intel(R) Iris(R) Xe Graphics", "gpu"),
    ("cpu-znver3-AMD Ryzen 7", "cpu"),
    ("llvmpipe (LLVM 19.1.7, 256 bits)", "cpu"),
    ("llvmpipe (LLVM 19.1.7, 256 bits)", "gpu"),
    ("zink Vulkan 1.3(llvmpipe (LLVM 19.1.7, 256 bits))", "gpu"),
    ("SwiftShader Device (Subzero)", "gpu"),
    ("Intel(R) FPGA Emulation Device", "accelerator"),
]
REAL_NAMES = {name for name, _ in MODELS[:3]}


class Handle(NamedTuple):
    host_unified_memory: bool = True
    vendor: str = ""


def described(model, index=0, memory=1):
    return Device(index, *model, "platform", "1", memory, 128, Handle(), None)


@given(
    st.lists(st.tuples(st.sampled_from(MODELS), st.integers(1, 9), st.booleans()), max_size=5),
    st.sampled_from([None, "gpu", "cpu", "amd", "1"]),
)
def test_the_choice_works_and_is_what_was_asked_for(drawn, selector):
    devices = [described(model, index, memory) for index, (model, memory, _) in enumerate(drawn)]
    working = [device for device, (*_, works) in zip(devices, drawn, strict=True) if works]
    real = [device for device in working if device.name in REAL_NAMES]
    real_gpus = [device for device in real if device.kind == "gpu"]

    def attempt(device):
        if device not in working:
            raise DeviceError("it is broken")
        return device

    try:
        chosen, _ = first_working(Listing(devices, []), selector, attempt)
    except Error:
        chosen = None
    if selector is None:
        assert chosen in (real_gpus or real or working or [None])
    elif selector == "gpu":
        assert chosen in (real_gpus or [None])
    elif selector == "1":
        assert chosen == next((device for device in working if device.index == 1), None)
    elif selector == "amd" and any("Radeon" in device.name for device in devices):
        assert chosen in ([device for device in working if "Radeon" in device.name] or [None])
    elif selector == "cpu" and (cpus := [device for device in real if device.kind == "cpu"]):
        assert chosen in cpus


def test_a_rasteriser_is_no_gpu_but_can_be_named():
    devices = [described(MODELS[4])]
    with pytest.raises(NotFoundError, match=r"llvmpipe.*\(emulated gpu\)"):
        candidates(devices, "gpu")
    assert candidates(devices, "llvmpipe") == devices


def test_a_server_passes_over_a_gpu_and_says_why_and_times_the_next_once(machine, start_server, tmp_path):
    programs = platformdirs.user_cache_path("clinfer", ensure_exists=True) / "programs"
    programs.mkdir(exist_ok=True)
    (tmp_path / "clinfer").mkdir()
    (tmp_path / "clinfer/programs").symlink_to(programs)  # to save compiling
    variables = machine("AMD Radeon old", "Mali-G610", BROKEN_PLATFORM="1", XDG_CACHE_HOME=str(tmp_path))
    server = start_server(env=variables)
    with server.connect() as client:
        for name in ("one", "two"):
            network = client.load_network(relu((4,)), name=name, backends=["opencl"])
            assert_array_equal(network.run({"x": X})["y"], Y)
    assert "the OpenCL device is Mali-G610 (gpu)" in server.log
    for words in (
        "only OpenCL C 1.1",
        "RUSTICL_ENABLE=radeonsi",
        "platform Broken",
        "timing Mali-G610 in fp32",
    ):
        assert server.log.count(words) == 1, server.log
    (saved,) = (file.read_bytes() for file in (tmp_path / "clinfer/calibrations").iterdir())
    assert b'"outcome": "passed"' in saved or b"it was not done after" in saved  # as on a slow machine


def test_each_fault_is_told_and_the_next_device_is_taken(machine, clinfer_on):
    faults = {
        "mute": "could not describe the device",
        "closed": "DEVICE_NOT_AVAILABLE",
        "crashing": "status 70.*LLVM ERROR: cannot select",
        "idle": "wrong result",
    }
    done = clinfer_on(machine(*faults), "devices", "--json", "--portable")
    *broken, cpu = json.loads(done.stdout)
    for device, words in zip(broken, faults.values(), strict=True):
        assert len(re.findall(words, device["fault"])) == 1, device
        assert not device["default"]
    assert (cpu["default"], cpu["fault"], done.returncode) == (True, None, 0)


def test_a_server_stops_if_what_was_named_does_not_work(machine, clinfer_on):
    done = clinfer_on(machine("Intel old"), "serve", "--port=0", "--metrics-port=0", "--device=gpu")
    assert done.returncode == 1
    assert "no OpenCL device that matches 'gpu' works" in done.stderr
    assert "intel-opencl-icd" in done.stderr


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A file system in which Linux drives an Intel GPU."""
    for name in ("OCL_ICD_VENDORS", "RUSTICL_ENABLE"):
        monkeypatch.delenv(name, raising=False)
    (device := tmp_path / "sys/class/drm/renderD128/device").mkdir(parents=True)
    (driver := tmp_path / "sys/bus/pci/drivers/i915").mkdir(parents=True)
    (device / "driver").symlink_to(driver)
    return tmp_path


def create(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()


def test_the_diagnosis_names_the_driver_that_a_gpu_lacks(root):
    findings = "\n".join(diagnose(root=root))
    assert "No driver is registered" in findings
    assert "intel-opencl-icd" in findings
    assert findings.count("A container must be given it") == 1


def test_the_cure_is_what_is_still_missing(root, monkeypatch):
    def cures(*usable):
        return " ".join(gpu_cures([described(model) for model in usable], [], root))

    create(root / "dev/dri/renderD128")
    assert "install mesa-opencl-icd and set RUSTICL_ENABLE=iris" in cures(MODELS[0], MODELS[7])
    create(root / "etc/OpenCL/vendors/rusticl.icd")
    assert "driver, set RUSTICL_ENABLE=iris" in cures()
    assert "group" not in cures()
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may open any file
    assert "renderD128. Join its group" in cures()
    assert cures(MODELS[1]) == ""
    create(root / "dev/mali0")
    assert "libmali" in cures(MODELS[1])


def test_a_failed_build_has_the_compilers_words_and_no_folder(native):
    with pytest.raises(DeviceError, match="undeclared identifier 'missing'") as failure:
        native.context.build(["kernel void k(global int* x) { *x = missing; }"])
    assert "/" not in str(failure.value)


def test_an_excerpt_is_one_short_line_with_the_errors_first():
    notes = "".join(f"note {number}\n" for number in range(1000))
    words = excerpt(f"{notes}/home/ann/.cache/k.cl:3:1: error: a/b \x1b[0m\n    ^~~\n")
    assert words.startswith("k.cl:3:1: error: a/b [0m | note 0 | ")
    assert len(words) < 1600
