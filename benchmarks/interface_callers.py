"""A class for each way to use clinfer, with a method for each feature that it has."""

import subprocess
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import grpc
import numpy as np
import tritonclient.grpc as triton

import clinfer
from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from clinfer_server import Runtime
from tests.servers import COMMAND, environment

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Case:
    name: str
    path: Path
    x: np.ndarray
    y: np.ndarray
    """The right answer, which has the shape of `x`."""


@contextmanager
def segments(case):
    """Named segments that hold the input and the output."""
    blocks = {name: SharedMemory(create=True, size=case.x.nbytes) for name in "xy"}
    blocks["x"].buf[:] = case.x.tobytes()
    try:
        yield {name: block.name for name, block in blocks.items()}
    finally:
        for block in blocks.values():
            block.close()
            block.unlink()


def view(segment, case):
    return np.memmap(f"/dev/shm/{segment}", "float32", "r", shape=case.y.shape)


class Blocking:
    def __init__(self, client, case, scrape):
        self.client, self.case, self.scrape = client, case, scrape

    def load(self):
        self.net = self.client.load_network(self.case.path)

    def validate(self):
        return self.client.validate_network(self.case.path)

    def import_memory(self):
        self.io = self.net.bind()
        self.io.inputs["x"][...] = self.case.x

    def run(self):
        return self.net.run({"x": self.case.x})["y"]

    def run_imported(self):
        return self.io.run()["y"]

    def profile(self):
        with self.net.profile():
            self.run()

    def unload(self):
        return self.net.unload()


class Asyncio(Blocking):
    async def load(self):
        self.net = await self.client.load_network(self.case.path)

    async def import_memory(self):
        self.io = await self.net.bind()
        self.io.inputs["x"][...] = self.case.x

    async def run(self):
        return (await self.net.run({"x": self.case.x}))["y"]

    async def run_imported(self):
        return (await self.io.run())["y"]

    async def profile(self):
        async with self.net.profile():
            await self.run()


class Stubs:
    def __init__(self, stub, case, scrape, segments):
        self.stub, self.case, self.scrape, self.segments = stub, case, scrape, segments
        self.layout = {"dtype": pb.DATA_TYPE_FLOAT32, "shape": case.x.shape}

    def upload(self):
        yield pb.ModelUpload(header=pb.ModelUpload.Header(name=self.case.name))
        with self.case.path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield pb.ModelUpload(chunk=chunk)

    def load(self):
        list(self.stub.LoadNetwork(self.upload()))

    def validate(self):
        self.stub.ValidateNetwork(self.upload())

    def import_memory(self):
        def imported(call, name):
            tensor = pb.SharedTensor(name=name, segment=self.segments[name], **self.layout)
            return call(pb.ImportRequest(network=self.case.name, tensors=[tensor])).imports[name].id

        x, y = imported(self.stub.ImportInputs, "x"), imported(self.stub.ImportOutputs, "y")
        self.request = pb.WorkloadRequest(network=self.case.name, outputs={"y": y})
        self.request.inputs.add(name="x", import_id=x)
        self.y = view(self.segments["y"], self.case)

    def run(self):
        request = pb.WorkloadRequest(network=self.case.name)
        request.inputs.add(name="x", data=self.case.x.tobytes(), **self.layout)
        (y,) = self.stub.EnqueueWorkload(request).outputs
        return np.frombuffer(y.data, "float32").reshape(y.shape)

    def run_imported(self):
        self.stub.EnqueueWorkload(self.request)
        return self.y

    def profile(self):
        self.stub.SetProfiling(pb.SetProfilingRequest(network=self.case.name, enabled=True))
        self.run()
        self.stub.GetProfile(pb.GetProfileRequest(network=self.case.name))
        self.stub.SetProfiling(pb.SetProfilingRequest(network=self.case.name))

    def unload(self):
        self.stub.UnloadNetwork(pb.UnloadNetworkRequest(network=self.case.name))


class Triton:
    def __init__(self, client, case, segments):
        self.client, self.case, self.segments = client, case, segments
        self.scrape = client.get_inference_statistics

    def load(self):
        self.client.load_model(self.case.name)

    def import_memory(self):
        self.given = triton.InferInput("x", self.case.x.shape, "FP32")
        self.wanted = triton.InferRequestedOutput("y")
        for name, tensor in (("x", self.given), ("y", self.wanted)):
            self.client.register_system_shared_memory(name, self.segments[name], self.case.x.nbytes)
            tensor.set_shared_memory(name, self.case.x.nbytes)
        self.y = view(self.segments["y"], self.case)

    def run(self):
        given = triton.InferInput("x", self.case.x.shape, "FP32").set_data_from_numpy(self.case.x)
        return self.client.infer(self.case.name, [given]).as_numpy("y")

    def run_imported(self):
        self.client.infer(self.case.name, [self.given], outputs=[self.wanted])
        return self.y

    def unload(self):
        self.client.unload_model(self.case.name)


class CommandLine:
    def __init__(self, address, case):
        self.case, self.input = case, case.path.with_suffix(".npy")
        self.environment = environment(CLINFER_ADDRESS=address, CLINFER_BACKENDS="opencl")

    def command(self, *arguments):
        subprocess.run([*COMMAND, *arguments], env=self.environment, check=True, stdout=subprocess.DEVNULL)

    def load(self):
        self.command("load", self.case.path)

    def validate(self):
        self.command("inspect", self.case.path)

    def run(self):
        output = self.input.with_stem("output")
        self.command("run", self.case.name, self.input, "--output", output)
        return np.load(output)

    def profile(self):
        self.command("profile", self.case.name, self.input, "--runs=1")

    def unload(self):
        self.command("unload", self.case.name)


@asynccontextmanager
async def in_process(_, case):
    with Runtime(backends=["opencl"]) as runtime:
        yield Blocking(runtime, case, runtime.statistics)


@asynccontextmanager
async def blocking(server, case):
    with server.connect() as client:
        yield Blocking(client, case, server.scrape)


@asynccontextmanager
async def with_asyncio(server, case):
    async with clinfer.aio.connect(server.address) as client:
        yield Asyncio(client, case, None)


@asynccontextmanager
async def stubs(server, case):
    options = [("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(server.address, options) as channel, segments(case) as names:
        stub = RuntimeStub(channel)
        stub.GetServerInfo(pb.GetServerInfoRequest())  # connects
        yield Stubs(stub, case, None, names)


@asynccontextmanager
async def open_inference(server, case):
    with triton.InferenceServerClient(server.address) as client, segments(case) as names:
        client.is_server_live()  # connects
        yield Triton(client, case, names)
        client.unregister_system_shared_memory()


@asynccontextmanager
async def command_line(server, case):
    yield CommandLine(server.address, case)


CALLERS = {
    "in process": in_process,
    "blocking": blocking,
    "asyncio": with_asyncio,
    "plain gRPC": stubs,
    "Open Inference": open_inference,
    "command line": command_line,
}
