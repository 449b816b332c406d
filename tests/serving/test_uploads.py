"""Where a large upload's bytes are kept."""

import resource

import numpy as np
import pytest

from clinfer.v1 import runtime_pb2 as pb
from clinfer_server.formats.reader import LARGE_FILE, contents_of
from clinfer_server.graph.pages import mapping_of
from clinfer_server.serving.grpc.uploads import Uploads
from clinfer_server.thread_pool import ThreadPool

MODEL = np.random.default_rng(0).bytes(LARGE_FILE + 12345)


def receiving(folder):
    chunks = (pb.ModelUpload(chunk=MODEL[i : i + 1_000_000]) for i in range(0, len(MODEL), 1_000_000))
    parts = iter([pb.ModelUpload(header={"size": len(MODEL)}), *chunks])
    return Uploads(ThreadPool(), folder=folder).receive(parts, lambda: None)


def test_a_large_upload_is_written_once_to_a_nameless_file(tmp_path):
    with receiving(tmp_path) as (_, received, _):
        contents = contents_of(received, tmp_path)
    assert mapping_of(contents) is received.obj
    assert contents.tobytes() == MODEL
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("folder", "room"), [("missing", LARGE_FILE * 2), (".", 0), (".", 3_500_000)])
def test_it_goes_to_memory_if_the_folder_does_not_take_it(tmp_path, folder, room):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        with receiving(tmp_path / folder) as (_, received, _):
            is_whole, mapping = received == MODEL, mapping_of(received)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (is_whole, mapping) == (True, None)
