"""The image, the pods, Compose and the unit reach a GPU, and a pod that finds none stops."""

import re
import shlex
import subprocess

import pytest
import yaml

from clinfer_server.backends.opencl.device.diagnosis import _VENDORS
from tests.deploy.programs import DEPLOY, ROOT
from tests.deploy.test_manifests import MANIFESTS
from tests.servers import COMMAND, environment

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
PODS = {
    manifest["kind"]: spec
    for manifest in MANIFESTS
    if "containers" in (spec := manifest["spec"].get("template", manifest)["spec"])
}
COMPOSE = yaml.safe_load((DEPLOY / "compose.gpu.yaml").read_text())["services"]["server"]


def enabled_in(text):
    return set(re.search(r"RUSTICL_ENABLE=([\w,]+)", text)[1].split(","))


@pytest.mark.parametrize("kind", ["Deployment", "DaemonSet", "ServingRuntime"])
def test_a_pod_asks_for_a_gpu_and_stops_without_one(kind, tmp_path):
    (container,) = PODS[kind]["containers"]
    groups = PODS[kind].get("securityContext", {}).get("supplementalGroups")
    assert groups or container["securityContext"]["runAsGroup"]
    assert [count for name, count in container["resources"]["limits"].items() if "/" in name] == [1]

    settings = {each["name"]: each["value"] for each in container["env"] if "value" in each}
    only_pocl = environment(OCL_ICD_VENDORS="pocl.icd", OCL_ICD_FILENAMES="", **settings)
    local = ["--port=0", "--metrics-port=0", f"--socket={tmp_path}/socket"]
    done = subprocess.run(
        [*COMMAND, "serve", *local], env=only_pocl, capture_output=True, text=True, timeout=120
    )
    assert done.returncode
    assert "no OpenCL device matches 'gpu'" in done.stderr


def test_compose_gives_the_server_a_gpu_and_the_images_arguments():
    assert COMPOSE["environment"] == {"CLINFER_DEVICE": "gpu"}
    assert "/dev/dri" in COMPOSE["devices"][0]
    assert "GPU_GROUP:?" in COMPOSE["group_add"][0]
    assert COMPOSE["build"]["args"] == re.findall(r"^ARG (\w+)=", DOCKERFILE, re.MULTILINE)


def test_rusticl_is_enabled_for_each_gpu_that_the_server_would_advise_it_for():
    """The unit leaves out the GPUs whose own driver may be on the host."""
    unit = (DEPLOY / "clinfer.service").read_text()
    assert enabled_in(DOCKERFILE) - {"panthor"} == {each.rusticl for each in _VENDORS if each.rusticl}
    assert enabled_in(DOCKERFILE) - enabled_in(unit) == {
        each.rusticl for each in _VENDORS if each.rusticl and each.own_driver
    }
    assert "render" in re.search(r"^SupplementaryGroups=(.*)", unit, re.MULTILINE)[1].split()


def test_the_image_registers_rusticl_and_nvidia_but_not_clover(tmp_path):
    for name in ("mesa.icd", "pocl.icd", "rusticl.icd"):
        (tmp_path / name).touch()
    steps = [step for step in re.split(r"&&|\n", DOCKERFILE) if "/etc/OpenCL/vendors" in step]
    script = "&&".join(steps).replace("/etc/OpenCL/vendors", shlex.quote(str(tmp_path)))
    subprocess.run(["sh", "-c", script], check=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["nvidia.icd", "pocl.icd", "rusticl.icd"]
