"""Our splicing of tensors must agree with the protobuf library, both ways."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as nps

import clinfer
from clinfer.descriptions import NetworkInfo, NetworkOptions, Workload
from clinfer.tensor_info import Quantization, TensorInfo
from clinfer.v1 import runtime_pb2 as pb
from clinfer.wire import fields, fragments, messages, status, workloads

arrays = nps.arrays(
    st.sampled_from(["bool", "uint8", "int16", "float16", "float32", "int64", "complex128"]),
    nps.array_shapes(min_dims=0, min_side=0, max_side=5),
)
tensor_sets = st.dictionaries(st.text(max_size=20), arrays | st.text(max_size=8), max_size=4)


def by_the_library(network, tensors):
    request = pb.WorkloadRequest(network=network)
    for name, value in sorted(tensors.items()):
        if isinstance(value, str):
            request.inputs.add(name=name, import_id=value)
        else:
            dtype = pb.DataType.Value(f"DATA_TYPE_{value.dtype.name.upper()}")
            request.inputs.add(name=name, dtype=dtype, shape=value.shape, data=value.tobytes())
    return request


def read(reader, message):
    layout = reader.layout(message)
    return by_the_library(layout.head.network, layout.tensors(message))


def contents(request):
    return sorted((t.name, t.import_id, t.data) for t in request.inputs)


def spliced(network, tensors):
    return b"".join(
        workloads.encode(
            pb.WorkloadRequest(network=network).SerializeToString(), dict(sorted(tensors.items()))
        )
    )


@given(st.text(max_size=20), tensor_sets)
def test_the_library_reads_what_we_write(network, tensors):
    request = pb.WorkloadRequest.FromString(spliced(network, tensors))
    for tensor in request.inputs:
        tensor.ClearField("padding")
    assert request == by_the_library(network, tensors)


@given(st.lists(tensor_sets, max_size=4))
def test_we_read_what_the_library_writes(requests):
    reader = workloads.Reader(pb.WorkloadRequest.FromString)
    for tensors in requests * 2:
        request = by_the_library("net", tensors)
        assert read(reader, request.SerializeToString()) == request


@given(tensor_sets)
def test_our_messages_are_read_without_a_copy(tensors):
    message = spliced("net", tensors)
    for array in workloads.MessageLayout(message, bytes).tensors(message).values():
        assert isinstance(array, str) or (array.base is message and array.flags.aligned)


@given(tensor_sets, st.data())
def test_a_changed_byte_is_refused_or_read_as_the_library_reads_it(tensors, data):
    original = spliced("net", tensors)
    reader = workloads.Reader(lambda head: fields.parse(pb.WorkloadRequest, head))
    reader.layout(original)  # a layout that is remembered must not be used for the changed message
    place = data.draw(st.integers(0, len(original) - 1))
    changed = original[:place] + data.draw(st.binary(max_size=1)) + original[place + 1 :]
    try:
        ours = read(reader, changed)
    except clinfer.InvalidArgumentError:
        return
    theirs = pb.WorkloadRequest.FromString(changed)
    assert ours.network == theirs.network
    assert contents(ours) == contents(theirs)


def test_a_message_of_countless_fields_is_refused():
    with pytest.raises(clinfer.InvalidArgumentError, match="more than 16384 fields"):
        workloads.head_of(b"\x20\x01" * 1_000_000)


@given(st.lists(st.sampled_from([0, 1, 100, 2**20 - 1, 2**20, 2**20 + 1]), min_size=1, max_size=4))
def test_fragments_join_to_what_was_cut(sizes):
    parts = [bytes([number]) * size for number, size in enumerate(sizes)]
    pieces = iter(fragments.cut(parts))
    assert bytes(fragments.join(next(pieces), pieces)) == b"".join(parts)
    assert next(pieces, None) is None


@pytest.mark.parametrize("sizes", [[3], [3, 3], [6], [0, 5]])
def test_fragments_that_do_not_add_up_are_refused(sizes):
    pieces = (pb.WorkloadRequest(whole_size=5, fragment=bytes(size)).SerializeToString() for size in sizes)
    with pytest.raises(clinfer.InvalidArgumentError, match="do not add up"):
        fragments.join(next(pieces), pieces)


def test_descriptions_survive_the_wire():
    tensors = [
        TensorInfo("a", np.dtype("int8"), (0, "batch", None), Quantization((0.5, 0.25), (1, -1), 0)),
        TensorInfo("b", np.dtype("uint8"), (), Quantization((0.1,), (128,))),
        TensorInfo("c", np.dtype("float16"), None),
    ]
    info = NetworkInfo(
        "n",
        tensors,
        tensors[:1],
        [Workload("W", "cpu", ("x",), "m", 1, 2)],
        {"x": "why"},
        3,
        4,
        {"a": 1},
        "why not",
    )
    assert messages.network_from_proto(messages.network_to_proto(info)) == info
    for options in (
        NetworkOptions(shapes=[]),
        NetworkOptions(("cpu",), {"x": "cpu"}, "fp16", False, False, [{"a": (1,)}], 8),
    ):
        assert messages.options_from_proto(messages.options_to_proto(options)) == options


@pytest.mark.parametrize("kind", [k for k in vars(clinfer.errors).values() if isinstance(k, type)])
def test_every_error_keeps_its_class(kind):
    error = status.from_proto(status.to_proto(kind("the cause")))
    assert (type(error), str(error)) == (kind, "the cause")


def test_a_kind_from_a_later_server_is_known_by_its_code():
    described = status.to_proto(clinfer.NotFoundError("the cause"))
    described.kind = "NoSuchVersionError"
    assert type(status.from_proto(described)) is clinfer.NotFoundError
