"""Every feature through every interface, on a small and a large network.

python -m benchmarks.interfaces
"""

import argparse
import asyncio
import tempfile
from collections import defaultdict
from inspect import isawaitable
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from onnx.reference import ReferenceEvaluator

import clinfer
from benchmarks.interface_callers import CALLERS, Case
from clinfer_server.cli.output import track
from tests.servers import ServerProcess

SIZES = {"small": ((19, 23), 29, 2), "large": ((541, 961), 593, 30)}
"""An image's height and width, and the width and number of dense layers. No other benchmark has them."""

FEATURES = {
    "load": "load",
    "validate": "validate",
    "import": "import_memory",
    "run, inline": "run",
    "run, imported": "run_imported",
    "profile": "profile",
    "scrape": "scrape",
    "unload": "unload",
}
REPEATED = ("run", "run_imported", "profile", "scrape")


def network(image, width, layers):
    """Little arithmetic for its bytes, so that the interface takes most of the time."""
    random = np.random.default_rng(0)

    def weights(rows, columns):
        return random.normal(0, rows**-0.5, (rows, columns)).astype("float32")

    graph = clinfer.Graph()
    x = graph.input("x", (1, 3, *image))
    features = graph.op("ReduceMax", x, graph.constant([2, 3]), keepdims=0)
    for rows in [3] + [width] * (layers - 1):
        features = graph.tanh(graph.dense(features, weights(rows, width)))
    gains = graph.reshape(graph.dense(features, weights(width, 3)), (1, 3, 1, 1))
    graph.output("y", x * gains)
    return graph.to_onnx()


def make_case(folder, name):
    model, image = network(*SIZES[name]), SIZES[name][0]
    x = np.random.default_rng(1).random((1, 3, *image), np.float32)
    (path := folder / f"{name}.onnx").write_bytes(model)
    np.save(path.with_suffix(".npy"), x)
    return Case(name, path, x, *ReferenceEvaluator(model).run(None, {"x": x}))


async def result_of(method):
    result = method()
    return await result if isawaitable(result) else result


async def use_every_feature(caller, seconds):
    """Yields the median time of each feature that the interface has, from a load to an unload."""
    for feature, name in FEATURES.items():
        if not (method := getattr(caller, name, None)):
            continue
        times, end = [], perf_counter() + (seconds if name in REPEATED else 0)
        while not times or perf_counter() < end:
            started = perf_counter()
            result = await result_of(method)
            times.append(perf_counter() - started)
        if name.startswith("run"):
            np.testing.assert_allclose(result, caller.case.y, atol=1e-4)
        yield feature, median(times)


async def measure(server, case, rounds, seconds):
    """The interfaces take turns. An extra round comes first, which fills the cache of programs."""
    times = defaultdict(list)
    for _ in track(range(1 + rounds), case.name):
        for interface, connect in CALLERS.items():
            async with connect(server, case) as caller:
                async for feature, taken in use_every_feature(caller, seconds):
                    times[feature, interface].append(taken * 1e3)
    return {key: median(each[1:]) for key, each in times.items()}


def print_table(case, figures):
    print(f"\n{case.name}: a file of {case.path.stat().st_size:,} bytes, and {case.x.nbytes:,} each way\n")
    print("| ms |", " | ".join(CALLERS), "|")
    print("| --- " * (1 + len(CALLERS)) + "|")
    for feature in FEATURES:
        row = (figures.get((feature, interface)) for interface in CALLERS)
        cells = ("" if ms is None else f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}" for ms in row)
        print(f"| {feature} |", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each feature that can be repeated")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases = [make_case(Path(folder), name) for name in SIZES]
        with ServerProcess(folder, "--backends=opencl", "--named-shm=map") as server:
            with server.connect() as client:
                for loaded in client.networks():
                    loaded.unload()
            for case in cases:
                print_table(case, asyncio.run(measure(server, case, arguments.rounds, arguments.seconds)))


if __name__ == "__main__":
    main()
