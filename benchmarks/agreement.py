"""The largest differences between a server's answers and those of sentence-transformers and transformers.

python -m benchmarks.agreement URL PHOTO.jpg ...

It needs those two libraries, and a server with --http-port that has the exports of MODELS under these names.
"""

import argparse
import base64
import io
import json
import urllib.request
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers.image_utils import load_image

MODELS = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "classifier": "microsoft/resnet-50",
}
QUERY = "Which drivers does the server support?"
ODD_TEXTS = [
    "",
    "  spaces \n",
    "Привет, мир!",
    "今天天气很好。",
    "مرحبا بالعالم",
    "नमस्ते दुनिया",
    "naïve 🙂 İstanbul\0",
    "[SEP] and [CLS]",
    "too long " * 600,
]


def infer(url, network, output, **inputs):
    tensors = [
        {"name": name, "datatype": "BOOL" if data == [True] else "BYTES", "shape": [len(data)], "data": data}
        for name, data in inputs.items()
    ]
    body = json.dumps({"inputs": tensors, "outputs": [{"name": output}]}).encode()
    request = urllib.request.Request(
        f"{url}/v2/models/{network}/infer", body, {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as reply:
        (tensor,) = json.load(reply)["outputs"]
    return np.reshape(tensor["data"], tensor["shape"])


def variants(path):
    """The file, and its picture as other programs save one."""

    def saved(image, kind, **options):
        image.save(file := io.BytesIO(), kind, **options)
        return file.getvalue()

    photo, turned = Image.open(path).convert("RGB"), Image.Exif()
    turned[274] = 6
    transparent = Image.merge("RGBA", [*photo.split(), photo.convert("L")])
    return [
        path.read_bytes(),
        *(saved(photo.convert(mode), "JPEG") for mode in ("L", "CMYK")),
        saved(photo, "JPEG", progressive=True, exif=turned),
        *(saved(each, "PNG") for each in (transparent, photo.convert("P"), photo.resize((5, 9)))),
    ]


def logits_of(files):
    processor = transformers.AutoImageProcessor.from_pretrained(MODELS["classifier"], use_fast=False)
    model = transformers.AutoModelForImageClassification.from_pretrained(MODELS["classifier"])
    images = [load_image(Image.open(io.BytesIO(file))) for file in files]
    with torch.no_grad():
        return model(**processor(images, return_tensors="pt")).logits.numpy()


def report(network, ours, theirs):
    difference = np.abs(ours - theirs).max()
    print(f"| {MODELS[network]} | {len(ours)} | {np.abs(theirs).max():.2g} | {difference:.0e} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("photos", nargs="+", type=Path)
    arguments = parser.parse_args()
    url, page = arguments.url, Path(__file__).parents[1] / "docs/contributing.md"
    texts = ODD_TEXTS + page.read_text().split("\n\n")[:50]
    files = [file for path in arguments.photos for file in variants(path)]
    print("| model | inputs | largest value | largest difference |\n| --- | --- | --- | --- |")
    ours = infer(url, "embedder", "embedding", text=texts, truncate=[True])
    report("embedder", ours, SentenceTransformer(MODELS["embedder"]).encode(texts))
    ours = infer(url, "reranker", "score", text=[QUERY], text_pair=texts, truncate=[True])
    report("reranker", ours, CrossEncoder(MODELS["reranker"]).predict([(QUERY, text) for text in texts]))
    ours = infer(url, "classifier", "logits", image=[base64.b64encode(file).decode() for file in files])
    report("classifier", ours, logits_of(files))


if __name__ == "__main__":
    main()
