"""Decoding with a float16 Llama through a server on an NVIDIA GPU, beside `torch.compile` as a CUDA graph.

python -m benchmarks.decoding_gpu [--models 135m 1b] [--sequences 1 16] [--folder FOLDER]

The weights are random. Both sides start from token ids on the host, and end with logits there. The peer has a
static cache, and takes all sequences as one batch at one length. Each of ours is a process, at its own.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

import clinfer
from benchmarks.comparison import TOLERANCES, distance
from benchmarks.decoding_runs import LONGEST_COMPILE_SECONDS, Served, generate, greedy, wait_for_compiler
from tests.servers import ServerProcess, wait_until

MODELS = ("tiny", "135m", "1b")
CHECKED_STEPS = 16
LONGEST_START_SECONDS = 900


def prompt_of(length):
    return np.random.default_rng(0).integers(0, 1000, (1, length))


def one_caller(address, name, prompt, steps, barrier):
    """The ms for all its steps, and for each. The callers' prompts come first, and are not timed."""
    with clinfer.connect(address) as client:
        decoder = Served(client, client.network(name), prompt)
        decoder.start()
        ids, times = greedy(decoder.step(prompt_of(prompt))), []
        barrier.wait(LONGEST_COMPILE_SECONDS)
        began = time.perf_counter()
        for _ in range(steps):
            ids = greedy(decoder.step(ids))
            times.append(time.perf_counter())
        barrier.wait(LONGEST_COMPILE_SECONDS)
        return (1e3 * np.diff([began, *times])).tolist()


def served_times(server, name, count, options, pool, manager):
    """For the best round: ms for a step of every sequence, and the slowest step over the median."""
    rounds = []
    for _ in range(options.warm_rounds + options.rounds):
        wait_for_compiler(server)
        barrier, lengths = manager.Barrier(count), [options.prompt - n % options.prompt for n in range(count)]
        calls = [pool.submit(one_caller, server.address, name, n, options.steps, barrier) for n in lengths]
        times = np.array([call.result() for call in calls])
        each = np.median(times) if count == 1 else times.mean(1).max()
        rounds.append((each, times.max() / np.median(times)))
    return min(rounds[options.warm_rounds :])


def export(name, path):
    from benchmarks import llamas  # Only the processes that need PyTorch import it.

    if not path.exists():
        llamas.export(llamas.make(name), path)


def peer_results(name, count, options, compiled, turn):
    """The ms for a step, and the logits of its first steps. It compiles while the others do."""
    from benchmarks import llamas

    peer = llamas.StaticDecoder(llamas.make(name), count, options.prompt + options.steps, options.device)
    ids = prompt = prompt_of(options.prompt)
    logits = []
    for _ in range(CHECKED_STEPS):
        logits.append(peer.step(ids)[:1, -1:].copy())
        ids = greedy(logits[-1])
    compiled.wait(LONGEST_START_SECONDS)
    with turn:
        return min(
            median(generate(peer, prompt, options.steps)[1][1:]) for _ in range(options.rounds)
        ), logits


def agreement(ours, prompt, peer_logits):
    """With the peer's tokens given to ours: the largest error of the logits, and how many choices agree."""
    ids, errors, same = prompt, [], 0
    ours.start()
    for expected in peer_logits:
        found = ours.step(ids)[:, -1:]
        errors.append(distance({"logits": found}, {"logits": expected}))
        same += greedy(found) == (ids := greedy(expected))
    ours.start()
    return max(errors), same.item()


def print_profile(net, decoder, prompt):
    decoder.start()
    decoder.step(prompt)
    with net.profile() as profile:
        decoder.step(prompt[:, :1])
    totals = {}
    for event in profile.events:
        count, seconds = totals.get(key := f"{event.name} {event.method}", (0, 0))
        totals[key] = count + 1, seconds + event.duration
    print(
        net.info.unbatched_reason, net.info.unpadded_reason, len(net.info.state_in_place), "caches in place"
    )
    for key, (count, seconds) in sorted(totals.items(), key=lambda each: -each[1][1]):
        print(f"    {1e6 * seconds:8.0f} us in {count:3} of {key}")


def compare(name, path, options, pool, manager):
    counts, prompt = options.sequences, prompt_of(options.prompt)
    compiled, turn = manager.Barrier(len(counts) + 1), manager.Lock()
    peers = [pool.submit(peer_results, name, count, options, compiled, turn) for count in counts]
    pool.submit(export, name, path).result()
    settings = path.with_suffix(".toml")
    settings.write_text(f'[networks.{name}]\nstate = "auto"\nprecision = "fp16"\n')
    with ServerProcess(path, "--config", settings) as server, server.connect() as client:
        ours = Served(client, client.network(name), options.prompt)
        wait_until(
            lambda: compiled.n_waiting == len(peers) or any(x.done() for x in peers), LONGEST_START_SECONDS
        )
        if failed := next((each for each in peers if each.done()), None):
            compiled.abort()
            failed.result()
        compiled.wait()
        for count, (theirs, logits) in zip(counts, [each.result() for each in peers], strict=True):
            error, same = agreement(ours, prompt, logits)
            own, spread = served_times(server, name, count, options, pool, manager)
            verdict = "" if error < TOLERANCES["fp16"] else " WRONG"
            cells = f"{own:.2f} | {theirs:.2f} | {theirs / own:.2f}x | {spread:.1f} | {error:.0e}{verdict}"
            print(f"| {name} | {count} | {cells} | {same} of {CHECKED_STEPS} |", flush=True)
        if options.profile:
            print_profile(ours.net, ours, prompt)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS[1:])
    parser.add_argument("--sequences", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--prompt", type=int, default=448)
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where the exports are kept from run to run")
    parser.add_argument("--profile", action="store_true", help="also print where a step's time goes")
    parser.add_argument("--device", default="cuda", help="the peer's; on `cpu` it is not compiled")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    print("| model | sequences | clinfer, ms | peer, ms | gain | slowest over median | error | same tokens |")
    print("| --- " * 8 + "|")
    with ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        pool = stack.enter_context(
            ProcessPoolExecutor(max(*options.sequences, len(options.sequences) + 1), context)
        )
        manager = stack.enter_context(context.Manager())
        for name in options.models:
            compare(name, folder / f"{name}.onnx", options, pool, manager)


if __name__ == "__main__":
    main()
