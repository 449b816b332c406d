"""What a folder's files and a network's settings mean."""

import json

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import clinfer
from clinfer_server.media import folders
from tests.media import models
from tests.media.models import frame, hidden, saved

TEXTS = ["a b c d", "e f g"]
PHOTO = frame(30, 50)
DENSE = {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}


def load(runtime, source, **settings):
    return runtime.load_network(source, name="model", processing=settings)


def assert_embeds(network, pooled):
    expected = [pooled(hidden(text.split())) for text in TEXTS]
    np.testing.assert_allclose(network.run({"text": TEXTS})["embedding"], expected, atol=1e-5)


def resized(height, width):
    return np.asarray(Image.fromarray(PHOTO).resize((width, height), Image.Resampling.BILINEAR))


def test_every_pooling_mode(runtime, tmp_path):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    files = {"modules.json": models.MODULES[:2], "1_Pooling/config.json": {"pooling_mode": modes}}

    def pooled(x):
        weighted = np.average(x, 0, np.arange(len(x)) + 1)
        return np.concatenate([x[-1], x[0], x.max(0), x.mean(0), x.sum(0) / len(x) ** 0.5, weighted])

    network = load(runtime, models.embedder(tmp_path, **files))
    assert_embeds(network, pooled)
    assert network.info.length_axes, network.info.unpadded_reason


def test_a_dense_module_and_a_default_prompt(runtime, tmp_path):
    weight, bias = models.TABLE[:3], models.TABLE[3, :3]
    files = {
        "modules.json": [*models.MODULES[:2], DENSE],
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "2_Dense/model.safetensors": safetensors.numpy.save({"linear.weight": weight, "linear.bias": bias}),
        "config_sentence_transformers.json": {"prompts": {"query": "q "}, "default_prompt_name": "query"},
    }
    embedding = load(runtime, models.embedder(tmp_path, **files)).run({"text": ["a"]})["embedding"]
    np.testing.assert_allclose(embedding, [np.tanh(weight @ hidden("qa").mean(0) + bias)], atol=1e-5)


def test_a_saved_truncate_dim_cuts_the_normalised_embedding(runtime, tmp_path):
    folder = models.embedder(tmp_path, **{"config_sentence_transformers.json": {"truncate_dim": 3}})
    assert_embeds(load(runtime, folder), lambda x: x.mean(0)[:3] / np.linalg.norm(x.mean(0)))


def test_an_exports_own_embedding_serves_unless_the_settings_differ(runtime, tmp_path):
    graph = clinfer.Graph(opset=18)
    tokens = graph.op("Gather", models.TABLE, graph.input("input_ids", ("batch", "length"), "int64"))
    graph.output("token_embeddings", tokens)
    graph.output("sentence_embedding", graph.op("LpNormalization", graph.op("Gather", tokens, 1, axis=1)))
    folder = models.embedder(tmp_path, **{"onnx/model.onnx": graph})
    rows = models.TABLE[[models.WORDS.index(word) for word in ("[CLS]", "a", "[SEP]")]]
    for settings, expected in ({}, rows[1] / np.linalg.norm(rows[1])), ({"normalize": False}, rows.mean(0)):
        embedding = load(runtime, folder, **settings).run({"text": ["a"]})["embedding"]
        np.testing.assert_allclose(embedding, [expected], atol=1e-5)


@pytest.mark.parametrize("missing", ["modules.json", "1_Pooling/config.json"])
def test_pooling_is_never_guessed(runtime, tmp_path, missing):
    folder = models.embedder(tmp_path, **{missing: None})
    with pytest.raises(clinfer.InvalidArgumentError, match="set `pooling`"):
        load(runtime, folder)
    assert_embeds(load(runtime, folder, pooling="last", normalize=False), lambda x: x[-1])


def test_without_pooling_each_token_has_a_vector(runtime, tmp_path):
    texts = ["a", " ".join("b" * 30)]
    states = load(runtime, models.embedder(tmp_path), pooling="none").run({"text": texts})[
        "last_hidden_state"
    ]
    np.testing.assert_allclose(states, [np.pad(hidden("a"), [(0, 29), (0, 0)]), hidden("b" * 30)], atol=1e-5)


def test_a_reranker_has_the_activation_of_its_config(runtime, tmp_path):
    folder = models.reranker(
        tmp_path, sbert_ce_default_activation_function="torch.nn.modules.linear.Identity"
    )
    outputs = load(runtime, folder).run({"text": ["a"], "text_pair": ["b"]})
    assert outputs["score"].tolist() == outputs["logits"][0].tolist()


def test_settings_give_text_to_a_file_of_fixed_shape(runtime, tmp_path):
    model = models.encoder(shape=(1, 8), names=("ids", "input_mask", "segment_ids"))
    models.write(tmp_path, {"words.json": models.TOKENIZER})
    settings = {"tokenizer": "words.json", "relative_to": tmp_path, "pooling": "mean"}
    with pytest.raises(clinfer.InvalidArgumentError, match="set `token_inputs`"):
        load(runtime, model, **settings)
    network = load(runtime, model, **settings, token_inputs={"input_ids": "ids"})
    assert_embeds(network, lambda x: x.mean(0))
    with pytest.raises(clinfer.InvalidArgumentError, match="the model takes 8"):
        network.run({"text": ["a " * 7]})


def test_a_repository_in_the_cache(runtime, tmp_path):
    repository = models.write(tmp_path / "models--owner--tiny", {"refs/main": b"abc123"})
    blobs = models.embedder(repository / "blobs")
    for file in (each for each in blobs.rglob("*") if each.is_file()):
        (link := repository / "snapshots/abc123" / file.relative_to(blobs)).parent.mkdir(
            parents=True, exist_ok=True
        )
        link.symlink_to(file)
    for path in (repository, repository / "snapshots/abc123"):
        assert (folders.is_model_folder(path), folders.network_name(path)) == (True, "tiny")
    assert_embeds(load(runtime, repository), lambda x: x.mean(0) / np.linalg.norm(x.mean(0)))
    (blobs / "modules.json").unlink()
    with pytest.raises(clinfer.InvalidModelError, match=r"cannot read .*modules\.json"):
        load(runtime, repository, pooling="mean")


def test_a_byte_order_mark_is_read_past(runtime, tmp_path):
    files = {"tokenizer.json": models.TOKENIZER, "modules.json": models.MODULES[:2]}
    marked = {
        name: json.dumps(each, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
        for name, each in files.items()
    }
    assert_embeds(load(runtime, models.embedder(tmp_path, **marked)), lambda x: x.mean(0))


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"onnx/model.onnx": None, "onnx/model_qint8.onnx": None}, {}, "has no ONNX or TFLite model"),
        ({"onnx/model.onnx": None, "other.onnx": b""}, {}, "name one in the setting `file`"),
        ({}, {"file": "big.onnx"}, "onnx/model_qint8.onnx"),
        ({"tokenizer.json": b"version https://git-lfs"}, {}, "tokenizer.json as a tokenizer"),
        ({"config.json": "{}".encode("utf-16")}, {}, "config.json is not UTF-8"),
        ({"modules.json": {}}, {}, "modules.json: Input should be a valid array"),
        ({"modules.json": [{"path": "", "type": "models.LSTM"}]}, {}, "LSTM module"),
        ({"modules.json": [DENSE, *models.MODULES[1:]]}, {}, "Dense module there"),
        (
            {
                "modules.json": [*models.MODULES[:2], DENSE],
                "2_Dense/config.json": {"module_input_name": "token_embeddings"},
            },
            {},
            "module_input_name",
        ),
        ({"sentence_bert_config.json": None, "config.json": None}, {}, "set `max_length`"),
        ({"tokenizer.json": None}, {"pooling": "mean"}, "there is no tokenizer.json"),
        ({}, {"pooling": "average"}, "pooling"),
    ],
)
def test_a_fault_in_a_folder_is_named(runtime, tmp_path, files, settings, message):
    with pytest.raises(clinfer.Error, match=message):
        load(runtime, models.embedder(tmp_path, **files), **settings)


def test_an_unknown_processor_leaves_the_model_bare(runtime, tmp_path, caplog):
    files = {"model.onnx": models.echo(), "preprocessor_config.json": {"image_processor_type": "Donut"}}
    assert [info.name for info in load(runtime, models.write(tmp_path, files)).inputs] == ["pixel_values"]
    assert "the steps of Donut in preprocessor_config.json are not known" in caplog.text


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({"size": 8}, resized(8, 8) / 127.5 - 1),
        (
            {"image_processor_type": "MobileViTImageProcessorFast", "size": 12, "crop_size": [8, 22]},
            np.pad(resized(12, 20), [(0, 0), (1, 1), (0, 0)])[2:10, :, ::-1] / 255,
        ),
        (
            {"feature_extractor_type": "DetrFeatureExtractor", "size": 18, "max_size": 20},
            (resized(12, 20) / 255 - models.MEAN) / models.STD,
        ),
    ],
    ids=["by the model's type", "cropped, padded and flipped", "of open size"],
)
def test_image_processors(runtime, tmp_path, processor, expected):
    files = {"model.onnx": models.echo(), "config.json": {"model_type": "vit"}}
    network = load(runtime, models.write(tmp_path, files | {"preprocessor_config.json": processor}))
    np.testing.assert_allclose(
        network.run({"image": PHOTO})["seen"][0].transpose(1, 2, 0), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("shape", "dtype", "image", "expected"),
    [
        ((1, 8, 6, 3), "uint8", {}, resized(8, 6)),
        ((1, 8, 6, 3), "float16", {"mean": 0.5, "std": 0.5}, resized(8, 6) / 127.5 - 1),
        ((1, 8, 6, 1), "float32", {}, resized(8, 6) @ [[0.299], [0.587], [0.114]] / 255),
        (
            ("n", "h", "w", 3),
            "uint8",
            {"size": [10, 10], "resize": "letterbox", "fill": 114},
            np.pad(resized(6, 10), [(2, 2), (0, 0), (0, 0)], constant_values=114),
        ),
    ],
)
def test_settings_give_images_to_any_model(runtime, shape, dtype, image, expected):
    network = load(runtime, models.echo(shape, dtype, "image"), image=image)
    np.testing.assert_allclose(network.run({"image": [saved(PHOTO)] * 2})["seen"], [expected] * 2, atol=1e-3)
    own = np.ones((1, *expected.shape), dtype)
    np.testing.assert_array_equal(network.bare.run({"image": own})["seen"], own)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        (("n", 3, "h", "w"), {"image": {}}, "give it in `image.size`"),
        ((1, 3, 8, 8), {"image": {"size": [9, 9]}}, r"images would have \[9, 9\]"),
        ((1, 3, 8, 3), {"image": {}}, "image.layout"),
        ((1, 64), {"image": {}}, "one input of 4 axes"),
        ((1, 3, 8, 8), {"image": {"std": 0}}, "greater than 0"),
    ],
)
def test_image_settings_that_do_not_fit(runtime, shape, settings, message):
    with pytest.raises(clinfer.InvalidArgumentError, match=message):
        load(runtime, models.echo(shape), **settings)


@pytest.mark.parametrize(
    ("size", "sizes", "expected"),
    [(12, ("h", "w"), (1, 12, 20)), ([6, 7], ("h", "w"), (1, 6, 7)), ([6, 7], (4, 4), (1, 4, 4))],
)
def test_a_pixel_mask_is_all_ones(runtime, tmp_path, size, sizes, expected):
    model = models.echo()
    model.output("mask", model.op("Identity", model.input("pixel_mask", ("batch", *sizes), "int64")))
    processor = {"image_processor_type": "DetrImageProcessor", "size": size}
    folder = models.write(tmp_path, {"model.onnx": model, "preprocessor_config.json": processor})
    assert np.array_equal(load(runtime, folder).run({"image": PHOTO})["mask"], np.ones(expected))


def test_labels_from_a_file(runtime, tmp_path):
    (labels := tmp_path / "labels.txt").write_bytes("\ufeffcat\r\ndög\r\n".encode())
    assert load(runtime, models.echo((1, 2)), labels=str(labels)).outputs[0].labels == ("cat", "dög")
    with pytest.raises(clinfer.InvalidArgumentError, match=r"has 2 lines, but the outputs are \[1, 3\]"):
        load(runtime, models.echo((1, 3)), labels=str(labels))
