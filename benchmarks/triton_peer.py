"""Triton with models on its Python backend, and its Python client.

Both come from an environment of their own; docs/benchmarks/round-trips.md says how to make it.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from uuid import uuid4

import numpy as np

from clinfer.tensor_info import TensorInfo

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
START_SECONDS, CALL_SECONDS = 240, 60


@dataclass(frozen=True)
class Model:
    """`module` has the class TritonPythonModel, which gets `source` as a parameter."""

    name: str
    module: str
    source: str
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    max_batch: int = 0
    is_ragged: bool = False
    """Whether requests of different shapes join a batch."""
    instances: int = 1

    def config(self):
        def described(tensor):
            dims = [s if isinstance(s, int) else -1 for s in tensor.shape[1 if self.max_batch else 0 :]]
            shape = f"dims: {dims}" if dims else "dims: 1 reshape {}"
            return f"name: {json.dumps(tensor.name)} data_type: TYPE_{_datatype(tensor.dtype)} {shape}"

        return "\n".join(
            [
                'backend: "python"',
                f"max_batch_size: {self.max_batch}",
                "dynamic_batching {}" if self.max_batch else "",
                *(f"input {{ {described(t)} allow_ragged_batch: {self.is_ragged} }}" for t in self.inputs),
                *(f"output {{ {described(t)} }}" for t in self.outputs),
                # A model puts itself on the GPU. For Triton's part, its tensors are in host memory.
                f"instance_group {{ kind: KIND_CPU count: {self.instances} }}",
                f'parameters {{ key: "source" value {{ string_value: {json.dumps(self.source)} }} }}',
            ]
        )


def onnx_model(path, max_batch=0):
    """The file on ONNX Runtime. Requests are padded only if it takes a mask, which hides the padding."""
    from clinfer_server.formats import read_model

    graph = read_model(path)
    inputs, outputs = ([graph.tensors[name] for name in names] for names in (graph.inputs, graph.outputs))
    if not all(tensor.shape and not isinstance(tensor.shape[0], int) for tensor in inputs + outputs):
        max_batch = 0
    is_ragged = max_batch > 0 and any("mask" in tensor.name for tensor in inputs)
    return Model(path.stem, "benchmarks.triton_onnxruntime", str(path), inputs, outputs, max_batch, is_ragged)


def packages_of(environment):
    return Path(environment).resolve() / f"lib/python{PYTHON}/site-packages"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serve(environment, models, folder, http_port=None):
    """Gives the address for gRPC."""
    packages = packages_of(environment)
    home = packages / "pytriton/tritonserver"
    shutil.copy(home / f"python_backend_stubs/{PYTHON}/triton_python_backend_stub", home / "backends/python")
    paths = [str(packages), *map(os.path.abspath, sys.path)]
    for model in models:
        (folder / model.name / "1").mkdir(parents=True)
        (folder / model.name / "config.pbtxt").write_text(model.config())
        (folder / model.name / "1/model.py").write_text(
            f"import sys\nsys.path[:0] = {paths!r}\nfrom {model.module} import TritonPythonModel\n"
        )
    port = free_port()
    command = [
        home / "bin/tritonserver",
        f"--model-repository={folder}",
        f"--backend-directory={home / 'backends'}",
        "--disable-auto-complete-config",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
        *(["--http-address=127.0.0.1", f"--http-port={http_port}"] if http_port else ["--allow-http=false"]),
        "--allow-metrics=false",
    ]
    libraries = filter(None, [os.environ.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR")])
    variables = {"LD_LIBRARY_PATH": os.pathsep.join(libraries), "ORT_DISABLE_TELEMETRY": "1"}
    log = folder.with_suffix(".log")
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=os.environ | variables, stdout=file, stderr=file) as process,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while "Started GRPCInferenceService" not in log.read_text():
                if process.poll() is not None or time.monotonic() > deadline:
                    process.kill()
                    raise RuntimeError(f"Triton's log is:\n{log.read_text()}")
                time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


@contextmanager
def connect(environment, address, model, requests, answers, *, shared=False, protocol="grpc"):
    """Gives a function for each request, which makes it and returns its outputs by name.

    `answers` name each request's outputs. For shared memory they are also arrays of the right kind.
    """
    triton = _import_client(environment, protocol)
    patience = {"client_timeout": CALL_SECONDS} if protocol == "grpc" else {}  # HTTP's has one by default

    def inline(inputs, outputs):
        given = [triton.InferInput(name, x.shape, _datatype(x.dtype)) for name, x in inputs.items()]

        def call():
            for tensor, x in zip(given, inputs.values(), strict=True):
                tensor.set_data_from_numpy(x)
            result = client.infer(model, given, **patience)
            return {name: result.as_numpy(name) for name in outputs}

        return call

    def in_place(inputs, outputs):
        given = [triton.InferInput(name, x.shape, _datatype(x.dtype)) for name, x in inputs.items()]
        wanted = [triton.InferRequestedOutput(name) for name in outputs]
        for tensor in given:
            stack.enter_context(_region(client, tensor, inputs[tensor.name()]))
        views = {t.name(): stack.enter_context(_region(client, t, outputs[t.name()])) for t in wanted}
        for view in views.values():
            view.fill(0)

        def call():
            client.infer(model, given, outputs=wanted, **patience)
            return views

        return call

    try:
        with triton.InferenceServerClient(address) as client, ExitStack() as stack:
            yield list(map(in_place if shared else inline, requests, answers))
    except triton.InferenceServerException as error:  # it cannot be unpickled, which breaks a process pool
        raise RuntimeError(str(error)) from error


def batch_counts(environment, address):
    """The rows and the runs of all models so far."""
    with _import_client(environment).InferenceServerClient(address) as client:
        models = client.get_inference_statistics(client_timeout=CALL_SECONDS).model_stats
    return sum(model.inference_count for model in models), sum(model.execution_count for model in models)


def _import_client(environment, protocol="grpc"):
    if (packages := str(packages_of(environment))) not in sys.path:
        sys.path.append(packages)  # last, so that both clients use one grpcio and NumPy
    return import_module(f"tritonclient.{protocol}")


@contextmanager
def _region(client, tensor, array):
    """Puts a tensor in registered shared memory, and gives a view of it, filled from the array.

    It stays registered: Triton answers before it lets go of one, and until then refuses to drop it.
    """
    from tritonclient.utils import shared_memory

    name = f"triton-peer-{uuid4()}"
    region = shared_memory.create_shared_memory_region(name, f"/{name}", array.nbytes)
    try:
        view = np.asarray(np.memmap(f"/dev/shm/{name}", array.dtype, "r+", shape=array.shape))
        view[...] = array
        client.register_system_shared_memory(name, f"/{name}", array.nbytes)
        tensor.set_shared_memory(name, array.nbytes)
        yield view
    finally:
        shared_memory.destroy_shared_memory_region(region)


def _datatype(dtype):
    return dtype.name.upper().replace("FLOAT", "FP")
