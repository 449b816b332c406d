"""A TFLite file's signatures: choosing one, and the names that it gives to tensors."""

import asyncio

import grpc
import numpy as np
import pytest

import clinfer
import clinfer.aio
from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from tests.digits import MODEL
from tests.formats.tflite_models import with_signatures

SIGNED = with_signatures()
X = np.float32([2, -3])


def test_the_first_subgraph_is_the_default(each_client):
    net = each_client.load_network(SIGNED)
    assert (net.info.signature, net.info.signatures) == ("negate", ("negate", "square", "train"))
    assert [(each.name, each.alias) for each in (*net.inputs, *net.outputs)] == [("t0", "x"), ("t1", "y")]
    assert net.run({"t0": X})["t1"].tolist() == [-2, 3]


def test_another_is_chosen_by_name(each_client):
    net = each_client.load_network(SIGNED, signature="square")
    assert net.info.signature == "square"
    assert net.run({"t0": X})["t1"].tolist() == [4, 9]


def test_refusals(client):
    with pytest.raises(
        clinfer.InvalidArgumentError, match=r"no signature 'cube'.*'negate', 'square', 'train'"
    ):
        client.load_network(SIGNED, signature="cube")
    with pytest.raises(clinfer.UnsupportedError, match="FlexSave"):
        client.load_network(SIGNED, signature="train")
    with pytest.raises(clinfer.InvalidArgumentError, match="only TFLite files"):
        client.validate_network(MODEL, signature="negate")


def test_the_settings_file_chooses_one(start_server, tmp_path):
    (tmp_path / "signed.tflite").write_bytes(SIGNED)
    (tmp_path / "settings.toml").write_text('networks.signed.signature = "square"')
    server = start_server(
        tmp_path / "signed.tflite", "--config", tmp_path / "settings.toml", "--backends", "cpu"
    )
    with server.connect() as client:
        assert client.network("signed").run({"x": X})["y"].tolist() == [4, 9]


def test_the_client_takes_either_name(client):
    net = client.load_network(SIGNED, shapes=[{"x": (2,)}])
    outputs = net.run({"x": [2, -3]})
    assert list(outputs) == ["t1"]
    assert outputs["y"].tolist() == net.submit({"x": X}).result()["y"].tolist() == [-2, 3]
    for destination in (np.zeros(2, np.float32), client.shared_tensor((2,), np.float32).array):
        assert net.run({"x": X}, {"y": destination}) == {}
        assert destination.tolist() == [-2, 3]
    with net.bind({"x": (2,)}) as io:
        io.inputs["x"] += X
        assert io.run()["y"].tolist() == [-2, 3]
    with pytest.raises(clinfer.InvalidArgumentError, match="'t0' is given twice"):
        net.run({"x": X, "t0": X})

    async def run():
        return await (await clinfer.aio.Client(client).network(net.name)).run({"x": X})

    assert asyncio.run(run())["y"].tolist() == [-2, 3]


def test_the_protocol_takes_either_name(server, client):
    net = client.load_network(SIGNED)
    x, y = client.shared_tensor((2,), np.float32), client.shared_tensor((2,), np.float32)
    inputs = [pb.Tensor(name="x", import_id=net.import_inputs({"x": x})["x"].id)]
    request = pb.WorkloadRequest(
        network=net.name, inputs=inputs, outputs={"y": net.import_outputs({"y": y})["y"].id}
    )
    with grpc.insecure_channel(server.address) as channel:
        for value in (1, 2):
            x.array[...] = value
            assert not RuntimeStub(channel).EnqueueWorkload(request).outputs
            assert y.array.tolist() == [-value] * 2
