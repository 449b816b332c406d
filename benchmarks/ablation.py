"""What each fast path gains: models through a server and shared memory, with one path off at a time.

python -m benchmarks.ablation MODEL ... [--batches 1 32] [--shape MODEL=1x3x640x640 ...]

Servers load their models side by side. They are then timed one at a time, in alternating turns.
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.comparison import TOLERANCES, distance, take_turns
from benchmarks.inputs import add_input_options, example_inputs
from clinfer_server.backends.opencl.device.discovery import select_device
from clinfer_server.formats import read_model
from tests.servers import ServerProcess

APPLIES = {
    "persistent_kernels": lambda is_gpu, batch: not is_gpu or batch == 1,
    "tile_fusion": lambda is_gpu, batch: not is_gpu,
    "flash_attention": lambda is_gpu, batch: True,
    "overlapped_upload": lambda is_gpu, batch: is_gpu and batch > 1,
    "spinning": lambda is_gpu, batch: is_gpu,
    "busy_polling": lambda is_gpu, batch: batch == 1,
}
"""Where each fast path may be taken, and so gets a row."""
CLIENT_PATHS = {"spinning"}
NOTHING = ""


class Case(NamedTuple):
    model: Path
    batch: int
    inputs: dict
    fast_paths: list[str]

    @property
    def shapes(self):
        return {name: array.shape for name, array in self.inputs.items()}

    @property
    def servers(self):
        """What each of its servers has disabled."""
        return [NOTHING, *(path for path in self.fast_paths if path not in CLIENT_PATHS)]


def cases_of(arguments, device):
    """Only a model whose inputs all have an open first axis gets a batch above 1."""
    graphs = {model: read_model(model) for model in arguments.models}
    for batch in arguments.batches:
        paths = [path for path in arguments.paths if APPLIES[path](device.kind != "cpu", batch)]
        for model, graph in graphs.items():
            shapes = (graph.tensors[name].shape for name in graph.inputs)
            if paths and (batch == 1 or all(shape and not isinstance(shape[0], int) for shape in shapes)):
                inputs = example_inputs(graph, model.stem, arguments, batch if batch > 1 else None)
                yield Case(model, batch, inputs, paths)


def start_server(stack, case, disabled, precision):
    server = stack.enter_context(ServerProcess("--backends", "opencl", env={"CLINFER_DISABLE": disabled}))
    with server.connect() as client:
        client.load_network(case.model, precision=precision, shapes=[case.shapes])
    return server


def connect(stack, case, server, disabled):
    """Bound memory that has been run once, and the number of kernels."""
    os.environ["CLINFER_DISABLE"] = disabled  # the client reads it whenever it opens a socket
    network = stack.enter_context(server.connect()).network(case.model.stem)
    io = network.bind(case.shapes)
    for name, array in case.inputs.items():
        io.inputs[name][...] = array
    io.run()
    return io, len(network.placement)


def measure(case, servers, arguments):
    """Prints the case's rows, and returns whether all answers agree."""
    with ExitStack() as stack:
        bound = {
            disabled: connect(stack, case, servers.get(disabled, servers[NOTHING]), disabled)
            for disabled in (NOTHING, *case.fast_paths)
        }
        runs = {disabled: io.run for disabled, (io, _) in bound.items()}
        times = take_turns(runs, arguments.rounds, arguments.seconds)
        (on, kernels_on), ms_on, agree = bound.pop(NOTHING), times[NOTHING], True
        for path, (off, kernels_off) in bound.items():
            difference = distance(off.outputs, on.outputs)
            agree &= (is_close := difference <= TOLERANCES[arguments.precision])
            print(
                f"| {path} | {case.model.stem} | {case.batch} | {kernels_on} | {kernels_off} | {ms_on:.3f}"
                f" | {times[path]:.3f} | {times[path] / ms_on:.2f}x"
                f" | {difference:.1g}{'' if is_close else ' **wrong**'} |",
                flush=True,
            )
    return agree


def measure_together(cases, arguments):
    with ExitStack() as stack:
        with ThreadPoolExecutor(arguments.servers) as pool:
            starting = [
                {
                    off: pool.submit(start_server, stack, case, off, arguments.precision)
                    for off in case.servers
                }
                for case in cases
            ]
        return [
            measure(case, {off: future.result() for off, future in futures.items()}, arguments)
            for case, futures in zip(cases, starting, strict=True)
        ]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--paths", nargs="+", choices=APPLIES, default=list(APPLIES))
    add_input_options(parser)
    parser.add_argument("--precision", choices=TOLERANCES, default="fp32")
    parser.add_argument("--servers", type=int, default=8, help="the most at once, if a case needs no more")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each turn")
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def main():
    arguments, device = parse_arguments(), select_device(os.environ.get("CLINFER_DEVICE"))
    if not (cases := list(cases_of(arguments, device))):
        raise SystemExit(f"none of those fast paths applies to those models and batches on {device.name}")
    print(f"{device.name}, {arguments.precision}\n")
    print("| fast path | model | batch | kernels, on | kernels, off | ms, on | ms, off | gain | difference |")
    print("| --- " * 9 + "|")
    step = max(1, arguments.servers // max(len(case.servers) for case in cases))
    verdicts = [
        measure_together(cases[first : first + step], arguments) for first in range(0, len(cases), step)
    ]
    if not all(map(all, verdicts)):
        raise SystemExit("some outputs differ")


if __name__ == "__main__":
    main()
