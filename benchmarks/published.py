"""Published ONNX files through a server, beside ONNX Runtime in process, in one run.

python -m benchmarks.published FILE ... [--device gpu] [--backends opencl cpu] [--without flash_attention]
"""

import argparse
import os
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime

from benchmarks.comparison import TOLERANCES, distance, take_turns
from benchmarks.published_requests import generation, is_decoder, single_request
from clinfer_server.runtime.specialiser import HOT_RUNS
from tests.servers import ServerProcess, wait_until

LONGEST_COMPILE_SECONDS = 300
COLUMNS = (
    *("model", "request", "cold load, s", "warm load, s", "parts", "slowest first time, ms"),
    *("inline ms", "shared ms", "ONNX Runtime ms", "gain", "error"),
)


def onnx_runtime(model, folder):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.log_severity_level = 3
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def with_float_activations(model):
    """The model without leave to quantise MatMulNBits' activations, or None if it gives none."""
    exact = onnx.ModelProto.FromString(model.SerializeToString())
    levels = [each for node in exact.graph.node for each in node.attribute if each.name == "accuracy_level"]
    if not any(level.i for level in levels):
        return None
    for level in levels:
        level.i = 0
    return exact


def tolerance(model):
    has_halves = any(each.data_type == onnx.TensorProto.FLOAT16 for each in model.graph.initializer)
    return TOLERANCES["fp16" if has_halves else "fp32"]


def worst_distance(results, expected):
    pairs = zip(results, expected, strict=True)
    return max(distance(got, {name: x for name, x in wanted.items() if x.size}) for got, wanted in pairs)


@contextmanager
def loaded(path, cache, without, arguments):
    """The network in a new server that lacks a backend or a fast path, and the seconds that its load took."""
    backends = ",".join(name for name in arguments.backends if name != without)
    env = dict.fromkeys(("XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"), cache)
    env["CLINFER_DISABLE"] = "" if without in arguments.backends else without
    options = ("--device", arguments.device, "--backends", backends)
    with ServerProcess(*options, env=env) as server, server.connect() as client:
        began = time.perf_counter()
        net = client.load_network(path)
        yield server, net, time.perf_counter() - began


class Contender:
    """A cold load, the first time of each request, and then a warm load in a server that stays."""

    def __init__(self, stack, path, without, traffic, arguments):
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        with loaded(path, cache, without, arguments) as (_, net, self.cold):
            self.firsts = {kind: first_times(net, requests) for kind, requests in traffic.items()}
        self.server, self.net, self.warm = stack.enter_context(loaded(path, cache, without, arguments))
        self.parts = len(list(groupby(workload.backend for workload in self.net.placement)))
        self.name = path.parent.name if path.stem == "model" else path.stem
        self.name += f", without {without}" if without else ""

    def calls(self, stack, requests, expected):
        """Functions that send the requests, inline and shared, once the background compiler is idle."""
        bindings = []
        for request, outputs in zip(requests, expected, strict=True):
            # Outputs are named too, since the shapes of a merged decoder's depend on its branch.
            io = stack.enter_context(self.net.bind({n: x.shape for n, x in (request | outputs).items()}))
            for name, array in request.items():
                io.inputs[name][...] = array
            bindings.append(io)
        shared = partial(run_each, lambda io: io.run(), bindings)
        for _ in range(-(-HOT_RUNS // len(requests))):
            shared()
        wait_until(lambda: not self.server.metric("clinfer_specialising"), LONGEST_COMPILE_SECONDS)
        return {(self, "inline"): partial(run_each, self.net.run, requests), (self, "shared"): shared}


def first_times(net, requests):
    """Each request's outputs, and the ms of the slowest."""
    results, slowest = [], 0
    for request in requests:
        began = time.perf_counter()
        results.append(net.run(request))
        slowest = max(slowest, time.perf_counter() - began)
    return results, slowest * 1e3


def steady_times(contenders, peer, requests, expected, arguments):
    """The ms for one request, by contender and transport, and on the peer."""
    with ExitStack() as stack:
        calls = {"peer": partial(run_each, peer, requests)}
        for each in contenders:
            calls |= each.calls(stack, requests, expected)
        times = take_turns(calls, arguments.rounds, arguments.seconds)
    return {key: ms / len(requests) for key, ms in times.items()}


def run_each(run, requests):
    for request in requests:
        run(request)


def traffic_for(model, peer, arguments):
    if not is_decoder(model):
        return {"one row": [single_request(model, arguments.tokens, arguments.side)]}
    sizes = {name: int(size) for name, size in (pair.split("=") for pair in arguments.size)}
    prompt, *steps = generation(model, peer, arguments.prompt, arguments.steps, sizes)
    return {"prompt": [prompt], "step": steps}


def compare(path, arguments):
    """Print a row for each kind of request, and return whether all were right."""
    model = onnx.load(path, load_external_data=False)
    peer = onnx_runtime(model, path.parent)
    exact = with_float_activations(model)
    reference = onnx_runtime(exact, path.parent) if exact else peer
    traffic = traffic_for(model, peer, arguments)
    all_right = True
    with ExitStack() as stack:
        contenders = [Contender(stack, path, name, traffic, arguments) for name in ("", *arguments.without)]
        for kind, requests in traffic.items():
            expected = list(map(reference, requests))
            allowed = max(tolerance(model), 3 * worst_distance(map(peer, requests), expected))
            ms = steady_times(contenders, peer, requests, expected, arguments)
            for each in contenders:
                results, slowest = each.firsts[kind]
                error, shared = worst_distance(results, expected), ms[each, "shared"]
                all_right &= bool(error <= allowed)
                print(
                    f"| {each.name} | {kind} | {each.cold:.1f} | {each.warm:.1f} | {each.parts}"
                    f" | {slowest:.0f} | {ms[each, 'inline']:.2f} | {shared:.2f} | {ms['peer']:.2f}"
                    f" | {ms['peer'] / shared:.2f}x"
                    f" | {error:.1g}{'' if error <= allowed else f', **over {allowed:.2g}**'} |",
                    flush=True,
                )
    return all_right


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backends", nargs="+", default=["opencl"])
    parser.add_argument(
        "--without",
        nargs="+",
        default=[],
        metavar="NAME",
        help="for each fast path or backend, also time a server that lacks it",
    )
    parser.add_argument("--tokens", type=int, default=128, help="in an encoder's text")
    parser.add_argument("--side", type=int, default=320, help="of an image")
    parser.add_argument("--prompt", type=int, default=40, help="tokens in a decoder's first request")
    parser.add_argument("--steps", type=int, default=12, help="tokens that a decoder then makes")
    parser.add_argument(
        "--size",
        nargs="+",
        default=["kv_cache_dim=64", "encoder_sequence_length=1500"],
        metavar="NAME=1",
        help="a decoder's open sizes, other than its batch and its lengths",
    )
    parser.add_argument("--seconds", type=float, default=0.3, help="for each contender in each round")
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    print("| " + " | ".join(COLUMNS) + " |\n" + "| --- " * len(COLUMNS) + "|")
    verdicts = [compare(path.absolute(), arguments) for path in arguments.files]
    if not all(verdicts):
        raise SystemExit("some outputs are wrong")


if __name__ == "__main__":
    main()
