"""Machines with GPUs that have faults, made of PoCL's CPU devices by an OpenCL layer."""

import subprocess
from pathlib import Path

import pytest

from clinfer_server.backends.opencl import list_devices
from tests.servers import COMMAND, environment


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """`machine("Radeon old")` is the environment for one with such a GPU, and then a CPU."""
    if {device.platform for device in list_devices()} != {"Portable Computing Language"}:
        pytest.skip("PoCL is not the only driver")
    layer = tmp_path_factory.mktemp("false_gpus") / "layer.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", layer, Path(__file__).with_name("false_gpus.c")], check=True
    )
    return lambda *gpus, **others: {
        "OPENCL_LAYERS": str(layer),
        "DISGUISES": "".join(f"{name};" for name in gpus),
        "POCL_DEVICES": " ".join(["pthread"] * (len(gpus) + 1)),
        "CLINFER_DEVICE": "",
        "RUSTICL_ENABLE": "",
        **others,
    }


@pytest.fixture
def clinfer_on():
    return lambda variables, *arguments: subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, env=environment(**variables)
    )
