"""The first request of each new shape against the later ones, through a server.

python -m benchmarks.open_sizes FOLDER      # it holds minilm.onnx and ocr_det.onnx
"""

import argparse
import random
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

from tests.servers import ServerProcess

STEADY_RUNS = 3
SHAPES = {
    "minilm": [(1, length) for length in range(1, 201)],
    "ocr_det": [
        (1, 3, height, width) for height in (32, 96, 224, 352, 640) for width in (*range(32, 577, 64), 640)
    ],
}


def milliseconds(network, inputs):
    started = time.perf_counter()
    network.run(inputs)
    return (time.perf_counter() - started) * 1e3


def programs(server):
    """How many were needed so far, from the compiler or from the cache."""
    return sum(server.metric(f"clinfer_program_cache_{kind}_total") for kind in ("hits", "misses"))


def measure(server, network, shapes):
    """Prints a row, and returns whether every request kept to 3 times its steady time plus 20 ms."""
    before, times = programs(server), {}
    for shape in random.Random(0).sample(shapes, len(shapes)):
        inputs = {tensor.name: np.ones(shape, tensor.dtype) for tensor in network.inputs}
        times[shape] = [milliseconds(network, inputs) for _ in range(1 + STEADY_RUNS)]
    built = programs(server) - before
    shares = {shape: max(each) / (3 * median(each[1:]) + 20) for shape, each in times.items()}
    worst, late = max(shares, key=shares.get), sum(share > 1 for share in shares.values())
    extra = median(each[0] - median(each[1:]) for each in times.values())
    print(
        f"| {network.name} | {len(shapes)} | {built:.0f} | {late} | {extra:.1f}"
        f" | {list(worst)}: {max(times[worst]):.1f} against {median(times[worst][1:]):.1f} |"
    )
    return not built and not late


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    models = [parser.parse_args().folder / f"{name}.onnx" for name in SHAPES]
    with ServerProcess("--backends", "opencl", *models) as server, server.connect() as client:
        print("| model | shapes | programs built | over 3x + 20 ms | median extra ms at first | worst, ms |")
        print("| --- | --- | --- | --- | --- | --- |")
        kept = [measure(server, client.network(name), shapes) for name, shapes in SHAPES.items()]
    sys.exit(not all(kept))


if __name__ == "__main__":
    main()
