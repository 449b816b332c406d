"""Rank texts by how near their meaning is to a query, with an encoder such as all-MiniLM-L6-v2.

pip install "tokenizers>=1" huggingface_hub
hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir .
clinfer serve minilm=onnx/model.onnx &
python examples/embed_text.py minilm tokenizer.json "a pet" "Rates fell." "The cat sleeps."
"""

import argparse

import numpy as np
from tokenizers import Padding, Tokenizer, Truncation

import clinfer

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def embed(net, tokenizer, texts):
    """One request for all the texts. A text's embedding is the mean of its tokens', at unit length."""
    encodings = tokenizer.encode_batch(texts, padding=Padding(), truncation=Truncation(256))
    tokens = {name: np.array([getattr(e, field) for e in encodings]) for name, field in FIELDS.items()}
    outputs = net.run({tensor.name: tokens[tensor.name].astype(tensor.dtype) for tensor in net.inputs})
    sums = (outputs[net.outputs[0].name] * tokens["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("network")
parser.add_argument("tokenizer", help="the model's tokenizer.json")
parser.add_argument("query")
parser.add_argument("texts", nargs="+")
parser.add_argument("--address", default="127.0.0.1:8001")
arguments = parser.parse_args()

tokenizer = Tokenizer.from_file(arguments.tokenizer).compile()
with clinfer.connect(arguments.address, wait=30) as client:
    query, *texts = embed(client.network(arguments.network), tokenizer, [arguments.query, *arguments.texts])
for similarity, text in sorted(zip(texts @ query, arguments.texts, strict=True), reverse=True):
    print(f"{similarity:6.3f}  {text}")
