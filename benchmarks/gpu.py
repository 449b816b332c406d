"""Models through a server on an NVIDIA GPU, beside compiled PyTorch on the same card, in one run.

python -m benchmarks.gpu [--models NAME ...] [--batches 1 32] [--precisions fp32 fp16]

Each case is prepared in a process of its own, all at once. They are then timed one at a time.
"""

import argparse
import itertools
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import torch

from benchmarks import gpu_models, gpu_peers
from benchmarks.comparison import TOLERANCES
from tests.servers import ServerProcess

HEADLINE = ("resnet50", "mobilenet_v2", "vit_b_16", "minilm")
PEER = "torch.compile"
BARRIER_TIMEOUT = 900


def served(stack, path, inputs, precision, *server_options):
    client = stack.enter_context(stack.enter_context(ServerProcess(*server_options)).connect())
    shapes = {f"input{i}": tuple(x.shape) for i, x in enumerate(inputs)}
    io = client.load_network(path, backends=["opencl"], precision=precision, shapes=[shapes]).bind(shapes)
    for name, x in zip(shapes, inputs, strict=True):
        io.inputs[name][...] = x.numpy()

    def run():
        io.run()
        return io.outputs["output"]

    return run


def contenders(stack, name, batch, precision, path):
    inputs = gpu_models.inputs_for(name, batch)
    runs = {"clinfer": served(stack, path, inputs, precision)}
    if name in HEADLINE:
        runs["portable"] = served(stack, path, inputs, precision, "--portable")
    dtype = torch.float32 if precision == "fp32" else torch.float16
    runs[PEER] = gpu_peers.compiled(gpu_models.make(name), inputs, dtype)
    eager = gpu_peers.eager(gpu_models.make(name), inputs)
    if (name, batch, precision) == ("resnet50", 1, "fp32"):
        runs |= {"eager PyTorch": eager, "tinygrad": gpu_peers.tinygrad(path, inputs)}
    return runs, eager().astype(np.float64)


def milliseconds(runs, rounds=3, seconds=0.15):
    """Medians, over turns that alternate so that drift affects all alike."""
    times = {who: [] for who in runs}
    for _, (who, run) in itertools.product(range(rounds), runs.items()):
        stop = time.perf_counter() + seconds
        while (start := time.perf_counter()) < stop:
            run()
            times[who].append(time.perf_counter() - start)
    return {who: 1e3 * median(each) for who, each in times.items()}


def measure(case, path, barrier, lock):
    torch.set_num_threads(1)
    with torch.no_grad(), ExitStack() as stack:
        try:
            runs, expected = contenders(stack, *case, path)
            outputs = {who: [run() for _ in range(4)][-1] for who, run in runs.items()}
        except Exception:  # the other cases still wait for this one, twice
            barrier.wait(BARRIER_TIMEOUT)
            barrier.wait(BARRIER_TIMEOUT)
            raise
        barrier.wait(BARRIER_TIMEOUT)
        with lock:
            times = milliseconds(runs)
        barrier.wait(BARRIER_TIMEOUT)  # a server that stops would disturb those still being timed
        return times, {
            who: np.linalg.norm(y - expected) / np.linalg.norm(expected) for who, y in outputs.items()
        }


def report(results):
    print(f"| model | batch | precision | clinfer, ms | {PEER}, ms | gain | portable, ms | gain | error |")
    print("| --- " * 9 + "|")
    gains = {}
    for (name, batch, precision), (times, errors) in results.items():
        cells = [name, batch, precision, f"{times['clinfer']:#.3g}", f"{times[PEER]:#.3g}"]
        gain = {who: times[PEER] / times[who] for who in ("clinfer", "portable") if who in times}
        cells += [f"{gain['clinfer']:.2f}x"]
        cells += [f"{times['portable']:#.3g}", f"{gain['portable']:.2f}x"] if "portable" in gain else ["", ""]
        error = max(errors[who] for who in gain)
        cells += [f"{error:.0e}" + ("" if error < TOLERANCES[precision] else " WRONG")]
        print(f"| {' | '.join(map(str, cells))} |")
        for who in gain if name in HEADLINE else ():
            gains.setdefault(f"{who}, {precision}", []).append(gain[who])
    for label, each in gains.items():
        print(f"{label}: geometric mean {geometric_mean(each):.2f}x, least {min(each):.2f}x")
    for (name, batch, _), (times, _) in results.items():
        for who in times.keys() - {"clinfer", "portable", PEER}:
            print(
                f"{name}, batch {batch}: {who} {times[who]:.2f} ms, gain {times[who] / times['clinfer']:.1f}x"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=gpu_models.MAKERS, default=HEADLINE)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    options = parser.parse_args()
    cases = [(m, b, p) for p in options.precisions for m in options.models for b in options.batches]
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        context.Manager() as manager,
        ProcessPoolExecutor(len(cases), context) as pool,
    ):
        paths = {name: Path(folder, f"{name}.onnx") for name in options.models}
        list(pool.map(gpu_models.export, paths, paths.values()))
        barrier, lock = manager.Barrier(len(cases)), manager.Lock()
        futures = {case: pool.submit(measure, case, paths[case[0]], barrier, lock) for case in cases}
        failures = {case: error for case, future in futures.items() if (error := future.exception())}
        print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
        report(results := {case: future.result() for case, future in futures.items() if case not in failures})
    for case, error in failures.items():
        print(case, "failed:", repr(error))
    wrong = any(errors["clinfer"] >= TOLERANCES[case[2]] for case, (_, errors) in results.items())
    raise SystemExit(bool(failures) or wrong)


if __name__ == "__main__":
    main()
