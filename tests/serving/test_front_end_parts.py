"""The arena, the channel, the total of held bytes, and the way down from grpcio's private layer."""

import os
import socket

import grpc
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

import clinfer
from clinfer_server.serving.front_end.arena import IN_MESSAGE_BYTES, MAPPED_BYTES, Arena, FreeList
from clinfer_server.serving.front_end.channel import Channel
from clinfer_server.serving.grpc import core_server
from clinfer_server.serving.grpc.call import ServerCall
from clinfer_server.serving.grpc.held_bytes import HeldBytes
from clinfer_server.serving.grpc.public_server import PublicServer
from clinfer_server.serving.grpc.servers import server_type
from tests.servers import wait_until
from tests.serving.models import FOR_EVER, X, Y


@given(st.lists(st.integers(-40, 40), max_size=60))
def test_blocks_never_overlap_and_free_room_merges(steps):
    free, taken, used = FreeList(100), [], np.zeros(100, bool)
    for step in steps:
        if step > 0 and (offset := free.take(step)) is not None:
            assert used[offset : offset + step].tolist() == [False] * step
            used[offset : offset + step] = True
            taken.append((offset, step))
        elif step > 0:
            assert bytes(step) not in used.tobytes()
        elif taken:
            offset, size = taken.pop(step % len(taken))
            free.give_back(offset, size)
            used[offset : offset + size] = False


TENSORS = st.one_of(
    st.text(max_size=3),
    st.just(np.array(["a", "é"], object)),
    st.just(np.ones(3, ml_dtypes.bfloat16)),
    st.just(np.arange(IN_MESSAGE_BYTES, dtype="int32")[::-1]),
    arrays.arrays(
        st.sampled_from(["?", "u1", "i8", "f2", "f4", "c16"]), arrays.array_shapes(min_dims=0, min_side=0)
    ).map(np.transpose),
)


@settings(max_examples=60)
@given(st.dictionaries(st.text(max_size=2), TENSORS, max_size=4), st.booleans())
def test_tensors_cross_a_channel_and_an_arena_unchanged(tensors, will_free):
    writer = Arena()
    reader = Arena(os.dup(writer.descriptor))
    one, other = socket.socketpair()
    with one, other:
        Channel(one).send("tensors", writer.pack(tensors, will_free=will_free))
        [(_, packed)] = Channel(other).receive()
    got = reader.unpack(packed)
    assert list(got) == list(tensors)
    for name, tensor in tensors.items():
        assert_array_equal(got[name], tensor, strict=True)


def test_a_block_is_kept_until_the_last_view_of_it_has_gone():
    arena, unused = Arena(), []
    for size in (IN_MESSAGE_BYTES + 1, MAPPED_BYTES + 1):
        packed = arena.pack({"x": np.full(size, 7, "uint8")})
        view = arena.unpack(packed, unused)["x"].ravel()[1:].data
        block, before = packed[0], (len(unused), os.fstat(arena.descriptor).st_blocks)
        assert view[-1] == 7
        assert block not in unused
        del view
        if size < MAPPED_BYTES:
            assert unused == [block]
        else:
            assert os.fstat(arena.descriptor).st_blocks * 512 <= before[1] * 512 - size


def test_a_sender_never_waits_and_its_messages_keep_their_order():
    one, other = socket.socketpair()
    with one, other:
        sender, receiver = Channel(one), Channel(other)
        messages = [(number, bytes([number]) * 7 ** (number % 9)) for number in range(20)]
        for message in messages:  # more than the socket holds, with nobody reading
            sender.send(*message)
        got = []
        while len(got) < len(messages):
            got += receiver.receive()
        assert got == messages
        sender.close()
        sender.send("too late")
        with pytest.raises(EOFError):
            receiver.receive()


class IdleCall(ServerCall):
    receive = send = finish = None
    error = None

    def cancel(self, error=None):
        self.error = error
        self.mark_ended()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 60)), max_size=40))
def test_held_bytes_stay_within_the_total_and_the_largest_holder_pays(steps):
    total, calls, sizes = HeldBytes(100), [IdleCall("", peer) for peer in "aaabbc"], [0] * 6

    def of(peer):
        return sum(size for call, size in zip(calls, sizes, strict=True) if call.peer == peer)

    for index, size in steps:
        sizes[index] += size
        most = max(map(of, "abc"))
        if size:
            total.add(calls[index], size)
        else:
            calls[index].mark_ended()
        if evicted := [call for call in calls if call.error]:
            assert sum(sizes) > 100
            assert most in [of(call.peer) for call in evicted]
            assert isinstance(evicted[0].error, clinfer.ResourceExhaustedError)
        for place, call in enumerate(calls):
            if call.has_ended():
                calls[place], sizes[place] = IdleCall("", call.peer), 0
        assert sum(sizes) <= 100


def test_the_private_layer_is_used_only_if_it_works(monkeypatch, caplog):
    monkeypatch.delenv("CLINFER_DISABLE", raising=False)
    assert server_type() is core_server.CoreServer
    monkeypatch.setattr(core_server, "_core", None)
    assert server_type() is PublicServer
    assert f"grpcio {grpc.__version__} does not work" in caplog.text


def test_the_public_server_serves_and_drains(start_server, model_folder):
    server = start_server(model_folder, "--backends", "cpu", env={"CLINFER_DISABLE": "completion_queue"})
    with server.connect(transport="grpc") as client:
        for size in (4, 1_000_000):
            assert_array_equal(client.network("relu").run({"x": np.resize(X, size)})["y"], np.resize(Y, size))
        with pytest.raises(clinfer.NotFoundError, match="nowhere"):
            client.network("nowhere")
        endless = client.network("counter").submit({"steps": FOR_EVER})
        wait_until(lambda: server.metric("clinfer_running_requests"))
        endless.cancel()
        wait_until(lambda: not server.metric("clinfer_running_requests"))
        assert server.stop() == 0
    assert server.log.endswith("stopped\n")
