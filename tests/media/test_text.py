"""Text in, through a server."""

import string
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clinfer
from clinfer_server.media.limits import MAX_TEXTS
from clinfer_server.media.text import split_by_length
from tests.media import models
from tests.media.models import MAX_LENGTH, embedding
from tests.servers import wait_until


def letters(count, seed=0):
    return list(np.random.default_rng([count, seed]).choice(list(string.ascii_lowercase), count))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_each_text_of_a_mixed_list_gets_its_own_embedding(caller):
    known = {"": [], " \n": [], "МИР": ["мир"], "天天": ["天", "天"], "Café 🙂": ["cafe", "[UNK]"]}
    texts = [letters(index * 7 % (MAX_LENGTH - 1), index) for index in range(600)]
    network = caller.network("embedder")
    outputs = network.run({"text": [*known, *map(" ".join, texts)]})
    words = [*known.values(), *texts]
    assert list(outputs) == [info.name for info in network.outputs] == ["embedding", "token_count"]
    assert_close(outputs["embedding"], list(map(embedding, words)))
    assert outputs["token_count"].tolist() == [len(each) + 2 for each in words]


def test_a_long_text_is_cut_only_on_request(caller):
    network, words = caller.network("embedder"), letters(MAX_LENGTH - 1)
    with pytest.raises(
        clinfer.InvalidArgumentError, match=r"text 1 is too long: it has 41 tokens.* takes 40"
    ):
        network.run({"text": ["a", " ".join(words)]})
    outputs = network.run({"text": " ".join(words), "truncate": True})
    assert_close(outputs["embedding"], [embedding(words[:-1])])
    assert outputs["token_count"].tolist() == [MAX_LENGTH]


def test_a_reranker_scores_pairs(caller):
    passages = [letters(count) for count in (3, 30, 0)]
    logits = np.array([models.CLASSIFIER[0] @ models.hidden(["q"], each)[0] for each in passages])
    for queries in (["q"], ["q"] * 3):
        outputs = caller.network("reranker").run(
            {"text": queries, "text_pair": list(map(" ".join, passages))}
        )
        assert_close(outputs["logits"][:, 0], logits)
        assert_close(outputs["score"], 1 / (1 + np.exp(-logits)))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"text": []}, "holds no text"),
        ({"text": [b"\xff"]}, "UTF-8"),
        ({"text": np.ones(3)}, "expected strings"),
        ({"text": ["a"], "input_ids": [[1]]}, "has no input 'input_ids'"),
        ({"text": ["a"], "truncate": 1.0}, "expected one bool"),
        ({"text": ["a", "b"], "text_pair": ["a"] * 3}, "as many or one; got 2"),
        ({"text": [""] * (MAX_TEXTS + 1)}, "got 16,385 texts"),
        ({"text": ["a" * 2**20], "text_pair": ["a"] * 17}, "got 17,825,792 bytes"),
    ],
)
def test_a_bad_request_is_refused(caller, inputs, message):
    with pytest.raises((clinfer.InvalidArgumentError, clinfer.ResourceExhaustedError), match=message):
        caller.network("embedder").run(inputs)


def test_the_bare_model_is_callable_under_the_same_name(caller):
    network = caller.network("embedder")
    tokens = {"input_ids": [[2, 4, 3]], "attention_mask": [[1, 1, 1]], "token_type_ids": [[0, 0, 0]]}
    assert [info.name for info in network.bare.inputs] == list(tokens)
    assert_close(network.run(tokens)["last_hidden_state"], [models.hidden("a")])


def test_an_embedding_can_be_imported_or_kept(caller):
    network, texts = caller.network("embedder"), ["a", " ".join("b" * 30)]
    expected = [embedding(text.split()) for text in texts]
    shared = caller.shared_tensor((2, models.WIDTH), "float32")
    assert list(network.run({"text": texts}, network.import_outputs({"embedding": shared}))) == [
        "token_count"
    ]
    assert_close(shared.array, expected)
    assert_close(network.run({"text": texts}, keep=["embedding"])["embedding"].numpy(), expected)


def test_requests_of_different_lengths_share_runs(served):
    texts = [letters(index, index) for index in range(32)]
    batches = partial(served.metric, "clinfer_batches_total", network="embedder")
    with served.connect(transport="grpc") as client:
        network, before = client.network("embedder"), batches()

        def are_batched():
            futures = [network.submit({"text": [" ".join(words)]}) for words in texts]
            assert_close([each.result()["embedding"][0] for each in futures], list(map(embedding, texts)))
            return batches() > before

        wait_until(are_batched, 60)


def test_a_front_end_follows_a_reload(tmp_path, start_server):
    """The first request after each change finds the front end with the wrong tokenizer."""
    folder = models.embedder(tmp_path, **{"sentence_bert_config.json": {"max_seq_length": 3}})
    server = start_server(f"embedder={folder}", "--workers", 1, "--backends", "cpu")
    with server.connect(transport="grpc") as client:
        network = client.network("embedder")
        with pytest.raises(clinfer.InvalidArgumentError, match="too long"):
            network.run({"text": ["a b"]})
        models.embedder(tmp_path)
        client.reload_network("embedder")
        assert_close(network.run({"text": ["a b"]})["embedding"], [embedding("ab")])
        plain = models.echo(["n"], object, "text")
        assert client.load_network(plain, name="embedder").run({"text": ["a"]})["seen"].tolist() == ["a"]
    assert server.metric("clinfer_requests_total") == 3


def test_a_list_outlives_reloads_and_never_mixes_two_models(runtime, folders):
    texts = [" ".join(letters(index % 30, index)) for index in range(2000)]
    settings = [{"pooling": "cls"}, {"pooling": "last"}]
    load = partial(runtime.load_network, folders["embedder"], name="reloaded")
    answers = [load(processing=each).run({"text": texts})["embedding"] for each in settings]
    network = runtime.network("reloaded")
    with ThreadPoolExecutor(1) as thread:
        reloads = thread.submit(lambda: [load(processing=each) for each in settings * 3])
        while not reloads.done():
            answer = network.run({"text": texts})["embedding"]
            assert any(np.allclose(answer, each, atol=1e-5) for each in answers)
        reloads.result()


@given(st.lists(st.integers(1, 3000) | st.integers(1, 60), min_size=1), st.integers(1, 64), st.booleans())
def test_sub_batches_cover_the_texts_with_little_padding(lengths, max_rows, may_pad):
    lengths.sort(reverse=True)
    sub_batches = [lengths[sub_batch] for sub_batch in split_by_length(lengths, max_rows, may_pad=may_pad)]
    assert [length for sub_batch in sub_batches for length in sub_batch] == lengths
    for sub_batch in sub_batches:
        padded = len(sub_batch) * sub_batch[0]
        assert len(sub_batch) == 1 or (len(sub_batch) <= max_rows and padded <= 2048)
        assert padded - sum(sub_batch) <= may_pad * max(16, padded / 16)
