"""Continue a text greedily with a language model that Optimum or ONNX Runtime's model builder exported.

python examples/generate.py FOLDER "Once upon a time" [--tokens 64]

The folder has model.onnx and tokenizer.json. The key-value cache stays on the device.
"""

import argparse
from pathlib import Path

from tokenizers import Tokenizer

import clinfer


def generate(net, prompt, count):
    """The server fills in `attention_mask` and `position_ids`, since it knows the cache's length."""
    with net.sequence() as sequence:
        ids = prompt
        for _ in range(count):
            logits = sequence.run({"input_ids": [ids]})["logits"]
            ids = [int(logits[0, -1].argmax())]
            yield ids[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--address", default="127.0.0.1:8001")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json")).compile()
    with clinfer.connect(arguments.address) as client:
        net = client.load_network(arguments.folder / "model.onnx", name="generate", state="auto")
        prompt = tokenizer.encode(arguments.prompt).ids
        print(tokenizer.decode([*prompt, *generate(net, prompt, arguments.tokens)]))


if __name__ == "__main__":
    main()
