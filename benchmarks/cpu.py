"""Models through a server on the OpenCL CPU device, beside the fastest peer in process, in one run.

python -m benchmarks.cpu FOLDER [--only NAME ...] [--batch 8] [--shape MODEL=1x3x640x640 ...]
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import psutil

from benchmarks.comparison import TOLERANCES, distance, take_turns
from benchmarks.cpu_peers import PEERS, SECOND_REFERENCES
from benchmarks.inputs import add_input_options, example_inputs
from clinfer_server.formats import read_model
from clinfer_server.passes import expand, simplify
from tests.servers import ServerProcess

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
    graph = simplify(expand(read_model(path)))
    inputs = example_inputs(graph, path.stem, arguments, arguments.batch)
    is_quantised = any("Quantize" in node.op or "QLinear" in node.op for node in graph.nodes)
    calls = peers_for(path, inputs)
    expected = next(iter(calls.values()))()
    second_reference = SECOND_REFERENCES[path.suffix](path, inputs)  # it owns the memory of its outputs
    second = second_reference()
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
    add_input_options(parser)
    parser.add_argument("--batch", type=int, help="the first size of every input")
    parser.add_argument("--precision", choices=TOLERANCES, default="fp32", help="ours; peers stay at float32")
    parser.add_argument("--seconds", type=float, default=0.4, help="for each contender in each round")
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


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
