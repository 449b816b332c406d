"""Tokens a second for lists of sentences of mixed lengths: sorted into sub-batches, and as one padded run.

python -m benchmarks.text_lists FOLDER
"""

import argparse
import random
import re
import time
from pathlib import Path

from tests.servers import ServerProcess, wait_until

SENTENCES = 256


def sentences():
    """From the manual."""
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    found = [
        each for page in pages for each in re.split(r"(?<=\.)\s+", page.read_text()) if 10 < len(each) < 600
    ]
    return random.Random(0).sample(found, SENTENCES)


def tokens_a_second(network, texts, size, keep=()):
    """The best of three passes. A list whose output is kept is not split."""
    rates = []
    for _ in range(3):
        started = time.perf_counter()
        lists = (
            {"text": texts[first : first + size], "truncate": True} for first in range(0, len(texts), size)
        )
        tokens = sum(network.run(each, keep=keep)["token_count"].sum() for each in lists)
        rates.append(tokens / (time.perf_counter() - started))
    return max(rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    texts = sentences()
    served = f"model={parser.parse_args().folder}"
    with ServerProcess(served, "--backends", "opencl") as server, server.connect() as client:
        network = client.network("model")
        tokens_a_second(network, texts, SENTENCES)
        wait_until(lambda: not server.metric("clinfer_specialising"), 120)
        print("| sentences in a request | in sub-batches | as one run |\n| --- | --- | --- |")
        for size in (1, 8, 32, 256):
            rates = (tokens_a_second(network, texts, size, keep) for keep in ((), ["embedding"]))
            print(f"| {size} | {' | '.join(f'{rate:,.0f}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main()
