"""Embeddings through OpenAI's own client, reranking, and images over HTTP."""

import base64

import numpy as np
import openai
import pytest
from numpy.testing import assert_allclose

from tests.http.calls import JSON_LENGTH, call, request
from tests.media import models
from tests.media.models import MAX_LENGTH, WIDTH, embedding


@pytest.fixture
def embed(served):
    with openai.OpenAI(base_url=f"{served.http_url}/v1", api_key="none", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["classifier", "embedder", "reranker"]
        assert client.models.retrieve("embedder").id == "embedder"
        yield lambda texts, model="embedder", **more: client.embeddings.create(
            model=model, input=texts, **more
        )


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_each_text_gets_its_embedding(embed, options):
    reply = embed(["a b c", "", "МИР"], **options)
    assert [row.index for row in reply.data] == [0, 1, 2]
    expected = [embedding(words) for words in ("abc", "", ["мир"])]
    assert_allclose([row.embedding for row in reply.data], expected, atol=1e-5)
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("embedder", 10, 10)
    assert_allclose(embed("a b c", **options).data[0].embedding, expected[0], atol=1e-5)


def test_fewer_dimensions_are_a_unit_vector_too(embed):
    start = embedding("a")[:3]
    assert_allclose(embed("a", dimensions=3).data[0].embedding, start / np.linalg.norm(start), atol=1e-5)
    with pytest.raises(openai.BadRequestError, match=f"this model has {WIDTH}, got 9"):
        embed("a", dimensions=9)


def test_a_long_text_is_cut_only_on_request(embed):
    texts = ["a", "b " * MAX_LENGTH]
    with pytest.raises(openai.BadRequestError, match="text 1 is too long"):
        embed(texts)
    reply = embed(texts, extra_body={"truncate": True})
    assert_allclose(reply.data[1].embedding, embedding("b" * (MAX_LENGTH - 2)), atol=1e-5)


def test_refusals_reach_the_client_as_its_own_errors(embed):
    for texts, model, words in [
        ([[9906, 1917]], "embedder", "check_embedding_ctx_length=False"),
        ([9906, 1917], "embedder", "got token ids"),
        ([], "embedder", "at least 1 item"),
        (["a"] * 2049, "embedder", "at most 2048 items"),
        (["a", None], "embedder", "input.1"),
        ("a", "reranker", "'embedding'"),
        ("a", "classifier", "'text'"),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            embed(texts, model)
        assert words in refusal.value.body["message"]
    with pytest.raises(openai.NotFoundError, match="no network 'absent'"):
        embed("a", "absent")


def test_documents_are_ranked_best_first(served):
    documents = ["a b", "c", "d e f", ""]
    logits = np.array([models.CLASSIFIER[0] @ models.hidden("q", text.split())[0] for text in documents])
    scores, order = 1 / (1 + np.exp(-logits)), np.argsort(-logits).tolist()
    body = {"model": "reranker", "query": "q", "documents": documents}
    reply = call(served, "/v1/rerank", body).json
    assert [result["index"] for result in reply["results"]] == order != sorted(order)
    assert_allclose([result["relevance_score"] for result in reply["results"]], scores[order], atol=1e-5)
    assert reply["usage"] == {"total_tokens": 4 * 4 + 6}

    body |= {"documents": [{"text": text} for text in documents], "top_n": 1, "return_documents": True}
    (best,) = call(served, "/v1/rerank", body).json["results"]
    assert best["document"] == {"text": documents[order[0]]}

    body |= {"documents": ["a " * MAX_LENGTH]}
    assert "too long" in call(served, "/v1/rerank", body).json["error"]["message"]
    assert call(served, "/v1/rerank", body | {"truncation": True}).json["usage"]["total_tokens"] == MAX_LENGTH


def test_an_image_comes_in_base64_or_as_the_whole_body(served):
    frame, path = models.frame(20, 30), "/v2/models/classifier/infer"
    file, expected = models.saved(frame), models.seen(frame).mean((1, 2))
    in_json = call(served, path, request([base64.b64encode(file).decode()], "BYTES", name="image"))
    assert_allclose(in_json.json["outputs"][0]["data"], expected, atol=0.01)
    alone = call(served, path, file, {JSON_LENGTH: "0", "Content-Type": "image/png"})
    assert_allclose(np.frombuffer(alone.binary, np.float32, 3), expected, atol=0.01)
