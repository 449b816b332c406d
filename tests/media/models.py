"""Tiny Hugging Face folders, and what their models should answer, worked out with NumPy and Pillow."""

import io
import json
import string

import numpy as np
from PIL import Image

import clinfer

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *string.ascii_lowercase, "мир", "天", "cafe"]
MAX_LENGTH, WIDTH = 40, 8
_random = np.random.default_rng(0)
TABLE, KINDS, CLASSIFIER = (_random.normal(size=(n, WIDTH)).astype("float32") for n in (len(WORDS), 2, 1))

TOKENIZER = {
    "version": "1.0",
    # Published files have these two, and neither may apply.
    "truncation": {"max_length": 5, "direction": "Right", "strategy": "LongestFirst", "stride": 0},
    "padding": {
        "strategy": {"Fixed": 64},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "[PAD]",
    },
    "added_tokens": [],
    "normalizer": {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": None,
        "lowercase": True,
    },
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
    "decoder": None,
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {word: index for index, word in enumerate(WORDS)},
    },
}
MODULES = [
    {"path": path, "type": f"sentence_transformers.models.{kind}"}
    for path, kind in (("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize"))
]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def write(folder, files):
    """Bytes are written as they are, a graph as ONNX, None not at all, and anything else as JSON."""
    for name, content in files.items():
        if content is not None:
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            content = content.to_onnx() if isinstance(content, clinfer.Graph) else content
            path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def encoder(
    *, ranks=False, shape=("batch", "length"), names=("input_ids", "attention_mask", "token_type_ids")
):
    """Each token's vector has some of its text's sum in it, so wrong padding changes it."""
    graph = clinfer.Graph(opset=18)
    ids, mask, kinds = (graph.input(name, shape, "int64") for name in names)
    x = graph.op("Gather", TABLE, ids) + graph.op("Gather", KINDS, kinds)
    shown = graph.op("Unsqueeze", graph.op("Cast", mask, to=1), [2])
    hidden = graph.tanh(x + graph.op("ReduceSum", x * shown, [1]) * 0.1)
    if ranks:
        graph.output("logits", graph.op("Gather", hidden, 0, axis=1) @ CLASSIFIER.T)
    else:
        graph.output("last_hidden_state", hidden)
    return graph


def hidden(words, pair=None):
    """The encoder's vectors for a text that is given as its tokens."""
    first, second = ["[CLS]", *words, "[SEP]"], [] if pair is None else [*pair, "[SEP]"]
    x = TABLE[[WORDS.index(word) for word in first + second]] + KINDS[[0] * len(first) + [1] * len(second)]
    return np.tanh(x + x.sum(0) * 0.1)


def embedding(words):
    mean = hidden(words).mean(0)
    return mean / np.linalg.norm(mean)


def embedder(folder, **changes):
    files = {
        "onnx/model.onnx": encoder(),
        "onnx/model_qint8.onnx": b"not chosen",
        "tokenizer.json": TOKENIZER,
        "tokenizer_config.json": {"model_max_length": 1e30},
        "config.json": {"max_position_embeddings": 512},
        "sentence_bert_config.json": {"max_seq_length": MAX_LENGTH},
        "modules.json": MODULES,
        "1_Pooling/config.json": {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
    }
    return write(folder, files | changes)


def reranker(folder, **config):
    config |= {"max_position_embeddings": MAX_LENGTH, "id2label": {"0": "LABEL_0"}}
    return write(
        folder, {"model.onnx": encoder(ranks=True), "tokenizer.json": TOKENIZER, "config.json": config}
    )


def echo(shape=("batch", 3, "height", "width"), dtype="float32", name="pixel_values"):
    graph = clinfer.Graph(opset=18)
    graph.output("seen", graph.op("Identity", graph.input(name, shape, dtype)))
    return graph


def classifier(folder):
    """It names an image's strongest colour, and also returns what it was given."""
    graph = clinfer.Graph(opset=18)
    pixels = graph.input("pixel_values", ("batch", 3, 14, 14))
    graph.output("logits", graph.op("ReduceMean", pixels, [2, 3], keepdims=0))
    graph.output("seen", pixels * 1.0)
    processor = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 14, "resample": 3}
    return write(
        folder,
        {
            "model.onnx": graph,
            "config.json": {"id2label": {"2": "blue", "0": "red", "1": "green"}},
            "preprocessor_config.json": processor | {"image_mean": MEAN, "image_std": STD},
        },
    )


FOLDERS = (embedder, reranker, classifier)


def seen(frame):
    """What the classifier gets: the shortest edge goes to 14 / 0.875, and the middle is kept."""
    height, width, _ = frame.shape
    new_height, new_width = (int(16 * side / min(height, width)) for side in (height, width))
    resized = np.asarray(Image.fromarray(frame).resize((new_width, new_height), Image.Resampling.BICUBIC))
    middle = resized[(new_height - 14) // 2 :, (new_width - 14) // 2 :][:14, :14]
    return ((middle / 255 - MEAN) / STD).transpose(2, 0, 1)


def frame(height, width):
    return np.random.default_rng([height, width]).integers(0, 256, (height, width, 3), np.uint8)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()
