"""Triton's Python backend running ONNX Runtime, and its Python client.

Both come from an environment of their own; docs/benchmarks/round-trips.md says how to make it.
"""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
instance_group { kind: KIND_CPU }
"""

MODEL = """
import sys
sys.path.insert(0, {packages!r})
import onnxruntime
import triton_python_backend_utils as utils

class TritonPythonModel:
    def initialize(self, args):
        self.session = onnxruntime.InferenceSession({model!r})

    def execute(self, requests):
        inputs = (utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests)
        outputs = (self.session.run(None, {{"x": x}})[0] for x in inputs)
        return [utils.InferenceResponse([utils.Tensor("y", y)]) for y in outputs]
"""


def packages_of(environment):
    return Path(environment).resolve() / f"lib/python{PYTHON}/site-packages"


@contextmanager
def serve(environment, model, folder):
    """Serves the model as "relu", and gives the address."""
    packages = packages_of(environment)
    home = packages / "pytriton/tritonserver"
    shutil.copy(home / f"python_backend_stubs/{PYTHON}/triton_python_backend_stub", home / "backends/python")
    (folder / "relu/1").mkdir(parents=True)
    (folder / "relu/config.pbtxt").write_text(CONFIG)
    (folder / "relu/1/model.py").write_text(MODEL.format(packages=str(packages), model=str(model)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        home / "bin/tritonserver",
        f"--model-repository={folder}",
        f"--backend-directory={home / 'backends'}",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
        "--allow-http=false",
        "--allow-metrics=false",
    ]
    variables = {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"), "ORT_DISABLE_TELEMETRY": "1"}
    log = folder.with_suffix(".log")
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=os.environ | variables, stdout=file, stderr=file) as process,
    ):
        try:
            deadline = time.monotonic() + 60
            while "Started GRPCInferenceService" not in log.read_text():
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"Triton did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


@contextmanager
def connect(environment, address, x, *, shared):
    """Gives a function that makes one request and returns the output."""
    sys.path.append(str(packages_of(environment)))  # last, so that both clients use one grpcio and NumPy
    import tritonclient.grpc as triton
    from tritonclient.utils import shared_memory

    with triton.InferenceServerClient(address) as client, ExitStack() as stack:
        given, wanted = triton.InferInput("x", x.shape, "FP32"), triton.InferRequestedOutput("y")

        def inline():
            given.set_data_from_numpy(x)
            return client.infer("relu", [given]).as_numpy("y")

        if not shared:
            yield inline
            return

        name = f"round-trips-{os.getpid()}"
        region = shared_memory.create_shared_memory_region(name, f"/{name}", 2 * x.nbytes)
        stack.callback(shared_memory.destroy_shared_memory_region, region)
        shared_memory.set_shared_memory_region(region, [x])
        client.register_system_shared_memory(name, f"/{name}", 2 * x.nbytes)
        stack.callback(client.unregister_system_shared_memory, name)
        given.set_shared_memory(name, x.nbytes)
        wanted.set_shared_memory(name, x.nbytes, offset=x.nbytes)
        y = np.memmap(f"/dev/shm/{name}", x.dtype, "r", x.nbytes, x.shape)

        def in_place():
            client.infer("relu", [given], outputs=[wanted])
            return y

        yield in_place
