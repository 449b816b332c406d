"""A command that only talks to a server imports little, since importing is most of its time."""

import pytest

from tests.servers import run_script

SCRIPT = """
import atexit, sys
from clinfer_server.cli import main
atexit.register(lambda: print(*sys.modules))
main()
"""
HEAVY = {"aiohttp", "onnx", "onnxruntime", "pydantic", "pyopencl"}


@pytest.mark.parametrize(("command", "unwanted"), [("list", HEAVY), ("health", {*HEAVY, "numpy", "rich"})])
def test_what_a_command_imports(server, command, unwanted):
    imported = set(run_script(SCRIPT, command, "--address", server.address)[-1].split())
    assert "grpc" in imported
    assert imported & unwanted == set()
