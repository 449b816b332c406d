"""How far a load or a specialisation moves another network's latency.

python -m benchmarks.interference MODEL --shape 1,32 [--rounds 5] [--rate 1000]

A bystander calls a small network through shared memory at a fixed rate, and a latency counts from when its
request was due. Each round has a quiet spell, a load of MODEL, and a specialisation for a new shape: --shape
with a longer last axis. Loads find their programs in the cache, and specialisations do not.
The p99 figures need cores that are free: an upload and a load keep two or three busy. The last column does
not: it is the user time of the server's own process, from as many rounds with no bystander.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

import clinfer
from tests.servers import ServerProcess, wait_until

WIDTH = 256
QUIET_SECONDS = 2
POLL_SECONDS = 0.25
MOST_SECONDS = 3600
HOT_RUNS = 33


def bystander_model():
    graph = clinfer.Graph()
    graph.output("y", graph.relu(graph.input("x", (1, WIDTH)) @ np.eye(WIDTH, dtype=np.float32)))
    return graph


def call_until(address, rate, started, stop):
    """When each request was due, and its latency. `perf_counter` is the same clock in every process."""
    samples = []
    with clinfer.connect(address) as client:
        io = client.network("bystander").bind()
        io.run()
        started.touch()
        start = time.perf_counter()
        for number in range(int(MOST_SECONDS * rate)):
            due = start + number / rate
            time.sleep(max(due - time.perf_counter(), 0))
            io.run()
            samples.append((due, time.perf_counter() - due))
            if number % 100 == 0 and stop.exists():
                break
    return np.array(samples)


class Phase:
    """The spells of one kind of work."""

    def __init__(self, name, server):
        self.name, self.spells, self.cpu_seconds = name, [], 0.0
        self._process = psutil.Process(server.process.pid)

    @contextmanager
    def spell(self):
        start, used = time.perf_counter(), self._process.cpu_times().user
        yield
        self.spells.append((start, time.perf_counter()))
        self.cpu_seconds += self._process.cpu_times().user - used

    @property
    def seconds(self):
        return sum(end - start for start, end in self.spells)

    def percentiles(self, samples):
        due, latencies = samples.T
        inside = np.any([(start <= due) & (due < end) for start, end in self.spells], axis=0)
        return np.percentile(latencies[inside] * 1e3, (50, 99, 100))


def specialise(server, network, shape, phase):
    """The requests that make the shape hot are left out, and so are the scrapes that watch for the end."""
    inputs = {tensor.name: np.ones(shape, tensor.dtype) for tensor in network.inputs}
    for _ in range(HOT_RUNS):
        network.run(inputs)
    while server.metric("clinfer_specialising"):
        with phase.spell():
            time.sleep(POLL_SECONDS)


def run_rounds(server, client, arguments, first):
    quiet, load, special = phases = [Phase(name, server) for name in ("quiet", "load", "specialisation")]
    for number in range(first, first + arguments.rounds):
        with quiet.spell():
            time.sleep(QUIET_SECONDS)
        with load.spell():
            network = client.load_network(arguments.model, name="loaded")
        *outer, last = arguments.shape
        specialise(server, network, (*outer, last + number * arguments.step), special)
        network.unload()
    return phases


def report(phases, alone, samples, rounds):
    print("| during | seconds each | p50 ms | p99 ms | p99 over quiet | worst ms | server's CPU ms each |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    quiet = phases[0]
    for phase, unwatched in zip(phases, alone, strict=True):
        if not phase.spells:  # the model has no open size
            continue
        p50, p99, worst = phase.percentiles(samples)
        print(
            f"| {phase.name} | {phase.seconds / rounds:.1f} | {p50:.3f} | {p99:.3f}"
            f" | {p99 / quiet.percentiles(samples)[1]:.2f} | {worst:.1f}"
            f" | {unwatched.cpu_seconds / rounds * 1e3:.0f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument(
        "--shape", required=True, type=lambda text: list(map(int, text.split(","))), help="of every input"
    )
    parser.add_argument("--step", type=int, default=32, help="how much the last axis grows in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rate", type=float, default=1000, help="the bystander's requests a second")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        ServerProcess(
            "--backends", "opencl", env={"XDG_CACHE_HOME": cache, "CUDA_CACHE_PATH": cache}
        ) as server,
        server.connect() as client,
        ProcessPoolExecutor(1, context) as pool,
    ):
        client.load_network(bystander_model(), name="bystander")
        client.load_network(arguments.model, name="loaded").unload()
        alone = run_rounds(server, client, arguments, 0)
        started, stop = Path(cache, "started"), Path(cache, "stop")
        calls = pool.submit(call_until, server.address, arguments.rate, started, stop)
        try:
            wait_until(lambda: started.exists() or calls.done())
            phases = run_rounds(server, client, arguments, arguments.rounds)
        finally:
            stop.touch()
        report(phases, alone, calls.result(), arguments.rounds)


if __name__ == "__main__":
    main()
