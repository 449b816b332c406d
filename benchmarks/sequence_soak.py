"""Sequences and device tensors whose clients are killed at random, and the server's memory meanwhile.

python -m benchmarks.sequence_soak [--sequences 10000]
"""

import argparse
import itertools
import multiprocessing
import random
import time

import psutil

import clinfer
from tests.servers import ServerProcess, wait_until
from tests.tiny_llama import WORDS, tiny_llama

CLIENTS, HELD, REPORTS = 3, 8, 5


def work(address, seed, started):
    """It holds a few sequences, and a tensor from each. `started` has no lock, which a kill could hold."""
    choices, held = random.Random(seed), {}
    with clinfer.connect(address, transport=choices.choice(["auto", "grpc"])) as client:
        net = client.network("llama")
        while True:
            sequence = net.sequence()
            started.value += 1
            prompt = choices.choices(range(WORDS), k=choices.randint(1, 200))
            held[choices.randrange(HELD)] = sequence, sequence.run({"input_ids": [prompt]}, keep=["logits"])
            choices.choice(list(held.values()))[0].run({"input_ids": [[1]]})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sequences", type=int, default=10_000)
    wanted, choices = parser.parse_args().sequences, random.Random(0)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["clinfer.remote.api"])
    print("| sequences | clients killed | resident MB | descriptors | threads |\n" + "| --- " * 5 + "|")
    with ServerProcess() as server, server.connect() as client:
        client.load_network(tiny_llama(), name="llama", state="auto")
        engine, seeds, total = psutil.Process(server.process.pid), itertools.count(), 0
        for report in range(1, REPORTS + 1):
            while total < wanted * report // REPORTS:
                counts = [context.RawValue("q") for _ in range(CLIENTS)]
                workers = [
                    context.Process(target=work, args=(server.address, next(seeds), n)) for n in counts
                ]
                for worker in workers:
                    worker.start()
                for worker, count in zip(workers, counts, strict=True):
                    wait_until(lambda count=count: count.value)
                    time.sleep(choices.uniform(0, 0.4))
                    assert worker.is_alive()
                    worker.kill()
                    worker.join()
                total += sum(count.value for count in counts)
            wait_until(
                lambda: not server.metric("clinfer_sequences") + server.metric("clinfer_device_tensors")
            )
            use = f"{engine.memory_info().rss >> 20} | {engine.num_fds()} | {engine.num_threads()}"
            print(f"| {total:,} | {next(seeds) - report + 1} | {use} |", flush=True)
        assert "Traceback" not in server.log, server.log


if __name__ == "__main__":
    main()
