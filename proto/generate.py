"""Generate the Python stubs from the .proto files here. With --check, only compare them.

Stubs refuse a runtime that is older than their generator, so the generator is held at the oldest grpcio
that the server supports. The client supports far older ones, so its stubs lose that check and
a keyword that those lack; `make test-client` runs them on the oldest.
"""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

GENERATOR_VERSION = "1.84.0"
PROTO = Path(__file__).resolve().parent

# A folder here, the tree and the package that its stubs go to, and the plugins that write them.
PACKAGES = (
    ("clinfer/v1", "client", "clinfer/v1", ("python", "grpc_python", "mypy", "mypy_grpc")),
    ("onnx", "client", "clinfer/building", ("python", "mypy")),
    ("inference", "server", "clinfer_server/serving/oip", ("python", "mypy")),
)

NEEDS_A_NEW_RUNTIME = re.compile(
    r"^(from google.protobuf import runtime_version .*?|_runtime_version.Validate.*?^\)|import warnings"
    r"|GRPC_GENERATED_VERSION = .*?^    \))\n|,\s+_registered_method=True",
    re.MULTILINE | re.DOTALL,
)


def generate(source: str, tree: str, package: str, plugins: tuple[str, ...]) -> dict[Path, str]:
    """Each stub's place in the checkout, and its text."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{plugin}_out={folder}" for plugin in plugins]
        sources = sorted((PROTO / source).glob("*.proto"))
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", f"-I{package}={PROTO / source}", *outputs, *sources],
            env=os.environ | {"PATH": sysconfig.get_path("scripts")},  # where the typing plugins are
            check=True,
        )
        stubs = {
            PROTO.parent / tree / stub.relative_to(folder): stub.read_text()
            for stub in Path(folder).rglob("*.py*")
        }
    return (
        {path: NEEDS_A_NEW_RUNTIME.sub("", text) for path, text in stubs.items()}
        if tree == "client"
        else stubs
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a committed stub is out of date")
    check = parser.parse_args().check
    if version("grpcio-tools") != GENERATOR_VERSION:
        sys.exit(f"install grpcio-tools=={GENERATOR_VERSION}; this is {version('grpcio-tools')}")
    stubs = {path: text for package in PACKAGES for path, text in generate(*package).items()}
    stale = {path: text for path, text in stubs.items() if not path.exists() or path.read_text() != text}
    if check and stale:
        sys.exit(f"out of date: {', '.join(path.name for path in stale)}; run python proto/generate.py")
    for path, text in stale.items():
        path.write_text(text)


if __name__ == "__main__":
    main()
