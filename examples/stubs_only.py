"""Run a network with nothing but gRPC and the generated stubs, as a client in any language would.

clinfer serve server/clinfer_server/cli/digits &
python examples/stubs_only.py [ADDRESS]
"""

import struct
import sys

import grpc

from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub

SEVEN = """
    ..#####.
    .....##.
    .....#..
    ..#####.
    ..####..
    ...##...
    ...#....
    ..##....
"""

pixels = [float(mark == "#") for mark in SEVEN if mark in ".#"]
image = pb.Tensor(
    name="image", dtype=pb.DATA_TYPE_FLOAT32, shape=[1, 1, 8, 8], data=struct.pack("<64f", *pixels)
)

with grpc.insecure_channel(sys.argv[1] if sys.argv[1:] else "127.0.0.1:8001") as channel:
    runtime = RuntimeStub(channel)
    # This call waits for the server to start and load its networks.
    runtime.GetNetwork(pb.GetNetworkRequest(network="digits"), wait_for_ready=True, timeout=60)
    reply = runtime.EnqueueWorkload(pb.WorkloadRequest(network="digits", inputs=[image]), timeout=10)

probabilities = struct.unpack("<10f", reply.outputs[0].data)
print(f"it is a {probabilities.index(max(probabilities))}")
