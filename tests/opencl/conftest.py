"""Backends for each target that the device can run. Only a Hopper GPU has `mma` besides its native one."""

import logging

import pytest

from clinfer_server import Runtime
from clinfer_server.backends.opencl import OpenCLBackend
from clinfer_server.backends.opencl.device.discovery import select_device
from clinfer_server.backends.opencl.execution import executable
from clinfer_server.backends.opencl.targets.choice import targets_for
from clinfer_server.backends.opencl.targets.nvidia.target import HopperTarget, MmaTarget
from tests.opencl.harness import is_cpu, with_target

TARGETS = {type(target): target for target in targets_for(select_device(None))}
NATIVE_AND_MMA = ["native", "mma"] if HopperTarget in TARGETS else ["native"]


@pytest.fixture(autouse=True)
def no_hidden_compile_error(caplog):
    """A load steps down from a kernel that does not compile, and would then give right answers."""
    caplog.set_level(logging.DEBUG, executable.log.name)
    yield
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert not [each for each in messages if each.startswith("generating") and "error:" in each]


@pytest.fixture(scope="session")
def native():
    """The backend with the device's quickest target. Stepping down would leave that one untested."""
    backend = OpenCLBackend()
    assert type(backend.target) is next(iter(TARGETS))
    return backend


@pytest.fixture(scope="session")
def mma(native):
    return with_target(native, TARGETS[MmaTarget])


@pytest.fixture(scope="session")
def portable():
    """Tilings follow the count of compute units, so on a CPU it is the same for every machine."""
    backend = OpenCLBackend(portable=True)
    return with_target(backend, compute_units=2) if backend.device.kind == "cpu" else backend


@pytest.fixture(params=[*NATIVE_AND_MMA, "portable"])
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=NATIVE_AND_MMA)
def gpu(request, native):
    """A CPU runs the portable GPU target's kernels in a GPU's place."""
    return request.getfixturevalue("portable" if is_cpu(native) else request.param)


@pytest.fixture(params=NATIVE_AND_MMA)
def nvidia(request):
    if MmaTarget not in TARGETS:
        pytest.skip("the device has no tensor cores")
    return request.getfixturevalue(request.param)


@pytest.fixture
def hopper(native):
    if HopperTarget not in TARGETS:
        pytest.skip("the device is not a Hopper GPU")
    return native


@pytest.fixture(scope="session")
def runtime():
    with Runtime(backends=["opencl"]) as opened:
        yield opened
