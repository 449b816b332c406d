"""Whatever comes in, a real server answers with a result or with one of its own refusals."""

import socket
from contextlib import suppress

import grpc
import onnx
from hypothesis import given
from hypothesis import strategies as st

import clinfer
from clinfer.v1 import runtime_pb2 as pb
from clinfer_server.formats import read_model
from clinfer_server.passes import simplify
from clinfer_server.serving.oip import inference_pb2 as oip
from tests.formats.test_onnx_files import SAMPLE
from tests.formats.test_tflite_models import SAMPLES
from tests.serving.test_local_socket import REQUEST, TENSOR, connected, frame, reply

REFUSALS = {"InvalidArgumentError", "NotFoundError", "PermissionDeniedError", "ResourceExhaustedError"}
IMPORT = pb.ImportRequest(network="relu", tensors=[TENSOR | {"descriptor": 0}]).SerializeToString()

sizes = st.integers(-2, 5) | st.sampled_from([2**31, 2**32, 2**62, 2**63 - 1, -(2**63)])
names = st.sampled_from(["x", "y"]) | st.text(max_size=3)
described = {
    "name": names,
    "dtype": st.just(pb.DATA_TYPE_FLOAT32) | st.integers(-1, 20),
    "shape": st.lists(sizes, min_size=1, max_size=1) | st.lists(sizes, max_size=34),
}
data = st.integers(0, 5).map(lambda count: bytes(4 * count))
workloads = st.builds(
    pb.WorkloadRequest,
    network=st.just("relu"),
    inputs=st.lists(st.fixed_dictionaries(described | {"data": data}), max_size=2),
    outputs=st.dictionaries(names, st.text(max_size=2), max_size=1),
    id=st.integers(0, 2),
).map(pb.WorkloadRequest.SerializeToString)
places = {"offset": sizes.map(abs), "descriptor": st.integers(0, 1)}
imports = st.builds(
    pb.ImportRequest,
    network=st.just("relu"),
    tensors=st.lists(st.fixed_dictionaries(described | places), max_size=2),
).map(pb.ImportRequest.SerializeToString)


@st.composite
def damaged(draw, *samples):
    message = bytearray(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(1, 3))):
        start, length = draw(st.integers(0, len(message))), draw(st.sampled_from([1, 1, 1, 0, 4]))
        message[start : start + length] = draw(
            st.binary(min_size=length, max_size=length) | st.binary(max_size=3)
        )
    return bytes(message)


calls = st.one_of(
    st.tuples(st.sampled_from([5, 6]), workloads | damaged(REQUEST)),
    st.tuples(st.sampled_from([2, 3]), imports | damaged(IMPORT)),
    st.tuples(st.integers(0, 7), st.binary(max_size=20)),
)


@given(st.lists(calls, min_size=1, max_size=4))
def test_frames(capped, calls):
    memory = clinfer.SharedMemory(16)
    with connected(capped) as sock:
        for method, body in calls:
            socket.send_fds(sock, [frame(method, body)], [memory.fileno()])
            status, answer = reply(sock)
            assert not status or pb.Error.FromString(answer).kind in {*REFUSALS, "DeadlineExceededError"}
        sock.sendall(frame(5, REQUEST))
        assert reply(sock)[0] == 0


@given(damaged(frame(5, REQUEST)))
def test_framing(capped, sent):
    with connected(capped) as sock:
        sock.sendall(sent)
        sock.shutdown(socket.SHUT_WR)
        sock.settimeout(20)
        with suppress(ConnectionResetError):
            while answer := sock.recv(4096):
                assert b"InternalError" not in answer


def test_grpc_requests(capped):
    fragment = pb.WorkloadRequest(whole_size=len(REQUEST), fragment=REQUEST).SerializeToString()
    methods = ["EnqueueWorkload", "StreamWorkloads", "ImportInputs", "GetNetwork", "ValidateNetwork"]

    @given(st.sampled_from(methods), workloads | imports | damaged(REQUEST, IMPORT, fragment))
    def call(method, message):
        replies = channel.stream_stream(f"/clinfer.v1.Runtime/{method}")(iter([message]), timeout=20)
        with suppress(grpc.RpcError):
            assert not any(b"InternalError" in answer for answer in replies)
        kind = dict(replies.trailing_metadata()).get("clinfer-error")
        assert replies.code() == grpc.StatusCode.OK or kind in REFUSALS, replies.details()

    with grpc.insecure_channel(capped.address) as channel:
        call()


def test_open_inference_requests(capped):
    number = st.fixed_dictionaries({"int64_param": sizes})
    optional = {
        "shared_memory_region": st.fixed_dictionaries({"string_param": names}),
        **dict.fromkeys(["shared_memory_offset", "shared_memory_byte_size"], number),
    }
    tensors = st.fixed_dictionaries(
        {
            "name": names,
            "shape": described["shape"],
            "datatype": st.sampled_from(["FP32", "BYTES", "BF16", ""]),
        },
        optional={
            "parameters": st.fixed_dictionaries({}, optional=optional),
            "contents": st.fixed_dictionaries({"fp32_contents": st.lists(st.just(1.0), max_size=5)}),
        },
    )
    requests = st.builds(
        oip.ModelInferRequest,
        model_name=st.just("relu"),
        inputs=st.lists(tensors, max_size=2),
        raw_input_contents=st.lists(data, max_size=2),
    ).map(oip.ModelInferRequest.SerializeToString)

    @given(requests | requests.flatmap(damaged))
    def call(message):
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        answer = infer.future(message, timeout=20)
        assert (
            answer.code() == grpc.StatusCode.OK
            or dict(answer.trailing_metadata())["clinfer-error"] in REFUSALS
        )

    with grpc.insecure_channel(capped.address) as channel:
        call()


@given(damaged(SAMPLE, *SAMPLES))
def test_model_files(model):
    with suppress(clinfer.Error):
        graph = simplify(read_model(model))
        assert set(graph.outputs) <= graph.tensors.keys()


OPERATORS = [
    "Add",
    "Concat",
    "Conv",
    "Expand",
    "Gather",
    "MatMul",
    "MaxPool",
    "Pad",
    "Reshape",
    "Slice",
    "Softmax",
    "Split",
    "Tile",
    "Transpose",
]
values = st.sampled_from(["x", "w", "k", "t0", "t1", ""])
attributes = st.fixed_dictionaries(
    {},
    optional={
        "axis": sizes,
        **dict.fromkeys(["kernel_shape", "strides", "perm", "pads"], st.lists(sizes, min_size=1, max_size=4)),
    },
)


@st.composite
def graphs(draw):
    """Well-formed messages whose meaning may be anything."""
    nodes = []
    for number in range(draw(st.integers(1, 2))):
        schema = onnx.defs.get_schema(draw(st.sampled_from(OPERATORS)), 21)
        reads = draw(st.lists(values, min_size=schema.min_input, max_size=min(schema.max_input, 4)))
        given = {name: value for name, value in draw(attributes).items() if name in schema.attributes}
        nodes.append(onnx.helper.make_node(schema.name, reads, [f"t{number}"], **given))
    shape, numbers = (draw(st.lists(kind, max_size=4)) for kind in (st.integers(0, 3) | st.just("n"), sizes))
    constants = [
        onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, [1, 1, 2], [1, 2]),
        onnx.helper.make_tensor("k", onnx.TensorProto.INT64, [len(numbers)], numbers),
    ]
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    graph = onnx.helper.make_graph(nodes, "g", [x], [onnx.ValueInfoProto(name=f"t{number}")], constants)
    return onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])


def test_graphs(client):
    @given(graphs())
    def validate(model):
        try:
            outputs = client.validate_network(model.SerializeToString()).outputs
        except (clinfer.InvalidArgumentError, clinfer.UnsupportedError, clinfer.ResourceExhaustedError):
            return
        assert [output.name for output in outputs] == [model.graph.output[0].name]

    validate()
