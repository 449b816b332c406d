"""Strings, aliases and a model's metadata, as Triton's client sees them."""

import json

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from clinfer.strings import MAX_STRINGS
from tests.formats.test_metadata import with_metadata
from tests.formats.tflite_models import with_signatures
from tests.oip.models import inline


def infer_text(caller, texts):
    given = triton.InferInput("x", [1, len(texts)], "BYTES").set_data_from_numpy(np.array([texts], object))
    return caller.infer("echo-BYTES", [given]).as_numpy("y")[0].tolist()


def test_strings_are_kept_whole(triton_client):
    texts = ["naïve 中文 🙂".encode(), b"", b"a\0b", b"last\0"]
    assert infer_text(triton_client, texts) == texts


def test_a_request_has_a_limit_on_strings(triton_client):
    with pytest.raises(InferenceServerException, match="1,048,576 strings"):
        infer_text(triton_client, [b""] * (MAX_STRINGS + 1))


@pytest.fixture
def load(served):
    with served.connect() as client:
        yield lambda model: client.load_network(model, name="described", backends=["cpu"]).name
        client.network("described").unload()


def test_a_request_may_use_aliases(triton_client, load):
    name, wanted = load(with_signatures()), [triton.InferRequestedOutput("y")]
    assert triton_client.get_model_config(name).config.parameters["t1.alias"].string_value == "y"
    reply = triton_client.infer(name, [inline("x", np.float32([2, -3]))], outputs=wanted)
    assert reply.as_numpy("y").tolist() == [-2, 3]


def test_the_configuration_has_the_metadata(triton_client, load):
    name = load(with_metadata({"labels.txt": "cat\n\ndog é\n"}))
    parameters = triton_client.get_model_config(name).config.parameters
    assert parameters["license"].string_value == "Apache-2.0"
    assert json.loads(parameters["t1.labels"].string_value) == ["cat", "", "dog é"]
