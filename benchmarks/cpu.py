"""Models through a server on the OpenCL CPU device, beside the fastest peer in process, in one run.

python -m benchmarks.cpu FOLDER [--only NAME ...] [--batch 8] [--shape MODEL=1x3x640x640 ...]
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import psutil

from benchmarks.contest import distance, take_turns
from benchmarks.cpu_peers import PEERS, SECOND_OPINIONS
from clinfer_server.formats import read_model
from clinfer_server.passes import simplify
from tests.servers import ServerProcess

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}
SMALL_MS = 1.0
OURS = "clinfer"


@dataclass
class Result:
    is_quantised: bool
    ours_ms: float
    peer_ms: float

    @property
    def gain(self):
        return self.peer_ms / self.ours_ms


def marks(shape, random):
    """Rows of dark marks on white. On plain noise a detector gives zeros, which would check nothing."""
    axes = sorted(np.argsort(shape[1:], kind="stable")[1:] + 1)
    rows, columns = np.indices([shape[axis] for axis in axes])
    is_dark = (random.random(rows.shape) < 0.5)[rows // 4, columns // 4] & (rows // 20 % 3 == 0)
    return np.where(is_dark, -1, 1).reshape([size if axis in axes else 1 for axis, size in enumerate(shape)])


def example_inputs(graph, shapes, values, batch):
    """An open size is 1 unless `shapes` gives it; the last shape serves the inputs after it."""
    random, inputs = np.random.default_rng(0), {}
    for position, name in enumerate(graph.inputs):
        info = graph.tensors[name]
        shape = [size if isinstance(size, int) else 1 for size in info.shape]
        if shapes and shape:
            shape = shapes[min(position, len(shapes) - 1)]
        if batch:
            shape = [batch, *shape[1:]]
        if name in values:
            inputs[name] = np.full(shape, values[name], info.dtype)
        elif info.dtype.kind == "f":
            noise = random.random(shape)
            inputs[name] = (marks(shape, random) + noise / 10 if len(shape) == 4 else noise).astype(
                info.dtype
            )
        else:
            inputs[name] = random.integers(0, 128, shape).astype(info.dtype)
    return inputs


def judge(outputs, expected, second, is_quantised, precision):
    """The error and its limit. Peers can differ on an output near zero, and do on a quantised model."""
    if not is_quantised:
        return min(distance(outputs, expected), distance(outputs, second)), TOLERANCES[precision]
    is_integer, apart = (
        any(output.dtype.kind != "f" for output in expected.values()),
        distance(second, expected),
    )
    return distance(outputs, expected), max(apart, 1) if is_integer else max(2 * apart, TOLERANCES[precision])


def peers_for(path, inputs):
    calls = {}
    for name, peer in PEERS[path.suffix].items():
        try:
            calls[name] = peer(path, inputs)
        except RuntimeError:
            if not calls:
                raise
            print(f"({name} cannot run {path.name})")
    return calls


def compare(path, arguments):
    graph = simplify(read_model(path))
    inputs = example_inputs(graph, arguments.shapes.get(path.stem), arguments.values, arguments.batch)
    is_quantised = any("Quantize" in node.op or "QLinear" in node.op for node in graph.nodes)
    calls = peers_for(path, inputs)
    expected = next(iter(calls.values()))()
    opinion = SECOND_OPINIONS[path.suffix](path, inputs)
    second = opinion()
    shapes = {name: array.shape for name, array in inputs.items()}
    with ServerProcess("--device", "cpu", "--backends", "opencl") as server, server.connect() as client:
        process = psutil.Process(server.process.pid)
        idle = process.memory_info().rss
        net = client.load_network(path, precision=arguments.precision, shapes=[shapes])
        io = net.bind(shapes)
        for name, array in inputs.items():
            io.inputs[name][...] = array
        times = take_turns({OURS: io.run, **calls}, arguments.rounds, arguments.seconds)
        error, allowed = judge(io.outputs, expected, second, is_quantised, arguments.precision)
        resident = process.memory_info().rss - idle
    ours, peer = times.pop(OURS), min(times, key=times.get)
    result = Result(is_quantised, ours, times[peer])
    verdict = "" if error <= allowed else f", **over {allowed:.2g}**"
    print(
        f"| {path.stem} | {ours:.2f} | {result.peer_ms:.2f} | {peer} | {result.gain:.2f}x"
        f" | {error:.1g}{verdict} | {resident / 1e6:.0f} |",
        flush=True,
    )
    return result, not verdict


def summarise(results):
    print("\n| models | count | geometric mean | least |\n| --- | --- | --- | --- |")
    for title, is_quantised in (("float", False), ("quantised", True)):
        if gains := [r.gain for r in results if r.is_quantised == is_quantised and r.peer_ms >= SMALL_MS]:
            print(f"| {title} | {len(gains)} | {geometric_mean(gains):.2f}x | {min(gains):.2f}x |")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of .onnx and .tflite files")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the stems of the files to take")
    parser.add_argument(
        "--shape", nargs="+", default=[], metavar="MODEL=2x3,4", help="input shapes, in order"
    )
    parser.add_argument("--value", nargs="+", default=[], metavar="INPUT=1", help="instead of random values")
    parser.add_argument("--batch", type=int, help="the first size of every input")
    parser.add_argument("--precision", choices=TOLERANCES, default="fp32", help="ours; peers stay at float32")
    parser.add_argument("--seconds", type=float, default=0.4, help="for each contender in each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.values = dict(pair.split("=") for pair in arguments.value)
    arguments.shapes = {
        model: [tuple(map(int, shape.split("x"))) for shape in shapes.split(",")]
        for model, shapes in (pair.split("=") for pair in arguments.shape)
    }
    return arguments


def main():
    arguments = parse_arguments()
    paths = [path for path in sorted(arguments.folder.iterdir()) if path.suffix in PEERS]
    print("| model | ms | peer's ms | fastest peer | gain | error | resident MB |")
    print("| --- " * 7 + "|")
    rows = [compare(path, arguments) for path in paths if path.stem in (arguments.only or [path.stem])]
    summarise([result for result, _ in rows])
    if not all(is_right for _, is_right in rows):
        raise SystemExit("some outputs are wrong")


if __name__ == "__main__":
    main()
