"""What open sizes cost: a new shape's first request through a server, a change of shape, and general kernels.

python -m benchmarks.open_sizes FOLDER      # it holds minilm, ocr_rec, ocr_det and resnet50 as .onnx files
"""

import argparse
import random
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np

from clinfer.errors import InvalidArgumentError
from clinfer_server.backends.opencl import OpenCLBackend
from clinfer_server.runtime.loading.dummy_inputs import sample_inputs
from clinfer_server.runtime.loading.examples import guess_shapes
from tests.opencl.harness import prepare, run
from tests.servers import ServerProcess

STEADY_RUNS = 3
SHAPES = {
    "minilm": [(1, length) for length in range(1, 201)],
    "ocr_det": [
        (1, 3, height, width) for height in (32, 96, 224, 352, 640) for width in (*range(32, 577, 64), 640)
    ],
}
USUAL_SHAPES = {
    "minilm": (1, 100),
    "ocr_rec": (1, 3, 48, 320),
    "ocr_det": (1, 3, 320, 320),
    "resnet50": (1, 3, 224, 224),
}
ROUNDS = 40


def milliseconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return (time.perf_counter() - started) * 1e3


def programs(server):
    """How many were needed so far, from the compiler or from the cache."""
    return sum(server.metric(f"clinfer_program_cache_{kind}_total") for kind in ("hits", "misses"))


def measure(server, network, shapes):
    """Prints a row, and returns whether every request kept to 3 times its steady time plus 20 ms."""
    before, times = programs(server), {}
    for shape in random.Random(0).sample(shapes, len(shapes)):
        inputs = {tensor.name: np.ones(shape, tensor.dtype) for tensor in network.inputs}
        times[shape] = [milliseconds(network.run, inputs) for _ in range(1 + STEADY_RUNS)]
    built = programs(server) - before
    shares = {shape: max(each) / (3 * median(each[1:]) + 20) for shape, each in times.items()}
    worst, late = max(shares, key=shares.get), sum(share > 1 for share in shares.values())
    extra = median(each[0] - median(each[1:]) for each in times.values())
    print(
        f"| {network.name} | {len(shapes)} | {built:.0f} | {late} | {extra:.1f}"
        f" | {list(worst)}: {max(times[worst]):.1f} against {median(times[worst][1:]):.1f} |"
    )
    return not late


def loaded(executable):
    """Compiles the general kernels as a load does, and returns a function from a shape to inputs."""
    graph = executable.graph
    for shapes in guess_shapes(graph):
        with suppress(InvalidArgumentError):
            run(executable, sample_inputs(graph, shapes))
            break
    return lambda shape: sample_inputs(graph, dict.fromkeys(graph.inputs, shape))


def measure_changes(executable, name):
    """Prints what a new shape and one met before add to a repeated one, on the same kernels."""
    inputs_for, shapes = loaded(executable), SHAPES[name]
    run(executable, inputs_for(max(shapes)))
    extras = []
    for seed in range(2):
        order = map(inputs_for, random.Random(seed).sample(shapes, len(shapes)))
        pairs = [[milliseconds(run, executable, inputs) for _ in range(2)] for inputs in order]
        extras.append(median(first - second for first, second in pairs))
    repeated = median(second for _, second in pairs)
    print(
        f"| {name} | {repeated:.2f} |", *(f"{extra * 1e3:.0f} ({extra / repeated:.0%}) |" for extra in extras)
    )


def measure_kernels(general, exact, name):
    """Prints the times on general and on exact kernels, whose runs alternate."""
    inputs = loaded(general)(USUAL_SHAPES[name])
    run(exact, inputs, specialise=True)
    rounds = [[milliseconds(run, each, inputs) for each in (general, exact)] for _ in range(ROUNDS)]
    slow, quick = np.quantile(rounds, 0.25, axis=0)
    print(f"| {name} | {list(USUAL_SHAPES[name])} | {slow:.2f} | {quick:.2f} | {slow / quick:.2f} |")


def heading(*columns):
    print("\n|", *(f"{column} |" for column in columns))
    print("|" + " --- |" * len(columns))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp32")
    arguments = parser.parse_args()
    paths = {name: arguments.folder / f"{name}.onnx" for name in USUAL_SHAPES}
    options = "--backends", "opencl", "--precision", arguments.precision
    with ServerProcess(*options, *map(paths.get, SHAPES)) as server, server.connect() as client:
        heading(
            "model", "shapes", "programs built", "over 3x + 20 ms", "median extra ms at first", "worst, ms"
        )
        kept = [measure(server, client.network(name), shapes) for name, shapes in SHAPES.items()]

    backend = OpenCLBackend()

    def opened(name):
        return prepare(backend, paths[name].read_bytes(), precision=arguments.precision)

    heading("model", "repeated shape, ms", "a new shape adds, us", "a shape met before adds, us")
    for name in SHAPES:
        with opened(name) as executable:
            measure_changes(executable, name)
    heading("model", "shape", "general kernels, ms", "exact kernels, ms", "ratio")
    for name in USUAL_SHAPES:
        with opened(name) as general, opened(name) as exact:
            measure_kernels(general, exact, name)
    sys.exit(not all(kept))


if __name__ == "__main__":
    main()
