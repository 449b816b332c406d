"""Round trips of a ReLU through clinfer and through Triton's Python backend, in one run.

python -m benchmarks.round_trips --triton ENVIRONMENT
"""

import argparse
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import grpc
import numpy as np

import clinfer
from benchmarks import triton_peer
from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from clinfer_server.cli.load_generator import LoadGenerator, summarise
from tests.servers import ServerProcess

SIZES = {"48 B": 12, "602 KB": 3 * 224 * 224, "25 MB": 3 * 1080 * 1920}
CLIENTS = 8


@contextmanager
def through_client(address, x, *, transport, shared):
    with clinfer.connect(address, transport=transport) as client:
        net = client.network("relu")
        if shared:
            io = net.bind({"x": x.shape})
            io.inputs["x"][...] = x
            yield lambda: io.run()["y"]
        else:
            yield lambda: net.run({"x": x})["y"]


@contextmanager
def through_triton(environment, address, x, **options):
    with triton_peer.connect(environment, address, "relu", [{"x": x}], [{"y": x}], **options) as (call,):
        yield lambda: call()["y"]


@contextmanager
def through_stubs(address, x):
    """Plain unary calls, with nothing but the generated code."""
    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
        stub = RuntimeStub(channel)

        def call():
            request = pb.WorkloadRequest(network="relu")
            request.inputs.add(name="x", dtype=pb.DATA_TYPE_FLOAT32, shape=x.shape, data=x.tobytes())
            return np.frombuffer(stub.EnqueueWorkload(request).outputs[0].data, np.float32)

        yield call


@contextmanager
def checked(connect, count):
    """The first and the last answer must be right."""
    x = np.random.default_rng(0).standard_normal(count, np.float32)
    with connect(x) as call:
        np.testing.assert_array_equal(call(), np.maximum(x, 0))
        yield call
        np.testing.assert_array_equal(call(), np.maximum(x, 0))


def compare(title, peer, ours, count, processes, arguments):
    """The contenders take turns, so that drift affects all alike."""
    if arguments.only not in title:
        return
    contenders = {"Triton": peer, **ours}
    timings = {name: [] for name in contenders}
    for _ in range(arguments.rounds):
        for name, connect in contenders.items():
            with LoadGenerator(processes) as generator:
                callers = [partial(checked, connect, count)] * processes
                timings[name].append(summarise(generator.run(callers, arguments.seconds)))
    figures = {
        name: [median(getattr(t, key) for t in own) for key in ("p50_ms", "p99_ms", "requests_per_second")]
        for name, own in timings.items()
    }
    peer_p50, _, peer_rate = figures["Triton"]
    for name, (p50, p99, rate) in figures.items():
        gain = peer_p50 / p50 if processes == 1 else rate / peer_rate
        print(f"| {title} | {name} | {p50:.3f} | {p99:.3f} | {rate:,.0f} | {gain:.1f}x |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton", required=True, type=Path, help="the environment that holds Triton")
    parser.add_argument("--backends", default="opencl")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contender in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=0, help="clinfer's front ends")
    parser.add_argument("--only", default="", help="a word that the cases' titles must have, such as HTTP")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        graph = clinfer.Graph(opset=17)
        graph.output("y", graph.relu(graph.input("x", ("n",))))
        model = Path(folder, "relu.onnx")
        model.write_bytes(graph.to_onnx())
        options = "--backends", arguments.backends, "--workers", arguments.workers, "--http-port", 0
        http_port = triton_peer.free_port()
        with (
            ServerProcess(*options) as server,
            triton_peer.serve(
                arguments.triton, [triton_peer.onnx_model(model)], Path(folder, "triton"), http_port
            ) as peer,
        ):
            with server.connect() as loader:
                loader.load_network(model, shapes=[{"x": (count,)} for count in SIZES.values()])
            triton = partial(through_triton, arguments.triton, peer)
            client = partial(through_client, server.address)
            shared = {"clinfer": partial(client, transport="auto", shared=True)}
            inline = {
                "clinfer, gRPC stream": partial(client, transport="grpc", shared=False),
                "clinfer, unary from stubs": partial(through_stubs, server.address),
                "clinfer, local socket": partial(client, transport="auto", shared=False),
            }
            print("| case | server | median ms | p99 ms | requests/s | against Triton |")
            print("| --- | --- | --- | --- | --- | --- |")
            for size, count in SIZES.items():
                compare(f"shared memory, {size}", partial(triton, shared=True), shared, count, 1, arguments)
            for size, count in SIZES.items():
                compare(f"inline, {size}", partial(triton, shared=False), inline, count, 1, arguments)
            title = f"shared memory, 48 B, {CLIENTS} clients"
            compare(title, partial(triton, shared=True), shared, SIZES["48 B"], CLIENTS, arguments)
            theirs, ours = (
                partial(through_triton, arguments.triton, address, protocol="http")
                for address in (f"127.0.0.1:{http_port}", server.http_url.removeprefix("http://"))
            )
            for size, count in SIZES.items():
                compare(f"HTTP, {size}", theirs, {"clinfer": ours}, count, 1, arguments)
            compare(
                f"HTTP, 48 B, {CLIENTS} clients", theirs, {"clinfer": ours}, SIZES["48 B"], CLIENTS, arguments
            )


if __name__ == "__main__":
    main()
