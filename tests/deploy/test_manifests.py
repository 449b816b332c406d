"""What cannot be run here is checked against its real schema, and against the command line."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml

from clinfer_server.cli import app
from tests.deploy.programs import DEPLOY, ROOT, find

MANIFESTS = [
    m for file in sorted(DEPLOY.glob("kubernetes/*.yaml")) for m in yaml.safe_load_all(file.read_text())
]
SERVING_RUNTIMES = [manifest for manifest in MANIFESTS if manifest["kind"] == "ServingRuntime"]
KSERVE_MODELS = Path(sys.prefix, "kserve/kserve/models")  # the Makefile puts them there
COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("version", ["1.27", "1.37"])
@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda manifest: manifest["kind"])
def test_kubernetes_schema(manifest, version):
    if manifest in SERVING_RUNTIMES:  # KServe makes a pod of its containers
        manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": manifest["metadata"]} | {
            "spec": {"containers": manifest["spec"]["containers"]}
        }
    assert kubernetes_validate.validate(manifest, version, strict=True) == version


def check_against_kserve(value, kind):
    """KServe's SDK is generated from its OpenAPI schema. It is read, since importing it needs much more."""
    if listed := re.fullmatch(r"list\[(\w+)\]", kind):
        assert isinstance(value, list)
        for item in value:
            check_against_kserve(item, listed[1])
    elif kind.startswith("V1alpha1"):
        module = re.sub(r"\B([A-Z])", r"_\1", kind).lower()
        source = (KSERVE_MODELS / f"{module}.py").read_text()
        types, keys = (
            ast.literal_eval(re.search(rf"{table} = ({{.*?}})", source, re.DOTALL)[1])
            for table in ("openapi_types", "attribute_map")
        )
        kinds = {key: types[attribute] for attribute, key in keys.items()}
        for key, field in value.items():
            check_against_kserve(field, kinds[key])
    else:
        assert type(value).__name__ == ("dict" if kind.startswith("V1") else kind)


def test_kserve_schema():
    check_against_kserve(SERVING_RUNTIMES, "list[V1alpha1ServingRuntime]")
    with pytest.raises(KeyError):
        check_against_kserve({"spec": {"protocols": []}}, "V1alpha1ServingRuntime")


def test_each_protocol_has_a_runtime_whose_one_port_speaks_it():
    options = {"grpc-v2": "--port", "v2": "--http-port"}
    for runtime in SERVING_RUNTIMES:
        (protocol,), (container,) = runtime["spec"]["protocolVersions"], runtime["spec"]["containers"]
        (port,) = container["ports"]
        assert f"{options.pop(protocol)}={port['containerPort']}" in container["args"]
    assert not options


def test_compose_schema():
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.compose-spec"]
    subprocess.run([*check, *DEPLOY.glob("compose*.yaml")], check=True)
    mounted = re.findall(r"(\.\.?/[\w./-]+)}?:/", (DEPLOY / "compose.yaml").read_text())
    assert {(DEPLOY / path).exists() for path in mounted} == {True}


def test_systemd_unit(tmp_path):
    unit = tmp_path / "clinfer.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/clinfer", sys.prefix))
    done = subprocess.run([find("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert (done.returncode, unit.name in done.stderr) == (0, False), done.stderr


def test_every_setting_is_one_that_serve_has():
    options = COMMANDS["serve"].params
    files = [
        ROOT / "Dockerfile",
        *DEPLOY.glob("compose*.yaml"),
        DEPLOY / "clinfer.service",
        *DEPLOY.glob("kubernetes/*"),
    ]
    text = "\n".join(file.read_text() for file in files)
    assert {"CLINFER_TOKEN"} < set(re.findall(r"CLINFER_[A-Z_]+", text)) <= {o.envvar for o in options}
    flags = {flag for line in re.findall(r"args: \[serve.*", text) for flag in re.findall(r"--[a-z-]+", line)}
    assert {"--log-format"} < flags <= {flag for option in options for flag in option.opts}
