"""Real sentences through /v1/embeddings: clinfer beside llama.cpp's server and Infinity, in float32.

python -m benchmarks.embeddings FOLDER --llama-server PROGRAM --gguf FILE --infinity PROGRAM
"""

import argparse
import asyncio
import base64
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from statistics import median
from time import perf_counter

import aiohttp
import numpy as np
import orjson

from benchmarks.triton_peer import free_port
from clinfer_server.backends.cgroups import usable_cores
from clinfer_server.cli.load_generator import WARM_UP_SHARE, Timing, summarise
from tests.servers import COMMAND, environment

NAME = "embedder"
START_SECONDS = 240
LEAST_COSINE = 0.9999
OFFLINE = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}


def sentences():
    """The prose of Python's language reference, shuffled. None is sent twice until all have been."""
    prose = " ".join(line for text in topics.values() for line in text.splitlines() if line[:1].isalpha())
    found = sorted({text for text in re.split(r"(?<=[a-z]\.)\s+(?=[A-Z])", prose) if 15 < len(text) < 500})
    return Random(0).sample(found, len(found))


def commands(arguments, scratch):
    """For each contender, its command line but for the address."""
    found = {}
    if arguments.llama_server:
        sizes = {"--parallel": arguments.callers, "--ctx-size": 512 * arguments.callers, "--ubatch-size": 512}
        found["llama.cpp"] = [
            *(
                arguments.llama_server,
                "--model",
                arguments.gguf,
                "--embeddings",
                "--offline",
                "--log-disable",
            ),
            *("--threads", usable_cores(), "--cache-ram", 0, *arguments.llama_options.split()),
            *(word for pair in sizes.items() for word in pair),
        ]
    for engine in ("optimum", "torch") if arguments.infinity else ():
        copy = shutil.copytree(arguments.folder, scratch / engine)  # it writes an optimised model there
        next(copy.rglob("*.onnx")).rename(copy / "model.onnx")
        found[f"Infinity, {engine}"] = [
            *("env", "-C", copy, arguments.infinity, "v2", "--model-id", "."),  # it finds only ./model.onnx
            *("--served-model-name", NAME, "--engine", engine),
            *("--device", "cpu", "--dtype", "float32", "--no-bettertransformer", "--no-model-warmup"),
            *("--pooling-method", "mean", "--url-prefix", "/v1", "--log-level", "warning"),
        ]
    ours = ["--port", 0, "--metrics-port", 0, "--backends", "opencl", "--workers", arguments.workers]
    return found | {"clinfer": [*COMMAND, "serve", f"{NAME}={arguments.folder}", *ours]}


@contextmanager
def serving(name, command, scratch):
    port = free_port()
    address = ["--host", "127.0.0.1", "--http-port" if name == "clinfer" else "--port", port]
    env = environment(**OFFLINE, INFINITY_HOME=str(scratch))
    with (
        (scratch / f"{name}.log").open("w+") as log,
        subprocess.Popen(list(map(str, command + address)), env=env, stdout=log, stderr=log) as process,
    ):
        try:
            yield process, f"http://127.0.0.1:{port}/v1/embeddings"
        finally:
            if process.poll() is not None:
                print(f"{name} ended:\n{Path(log.name).read_text()[-3000:]}")
            process.kill()


async def embed(session, url, texts):
    body = orjson.dumps({"model": NAME, "input": texts, "encoding_format": "base64"})
    async with session.post(url, data=body, headers={"Content-Type": "application/json"}) as reply:
        reply.raise_for_status()
        rows = orjson.loads(await reply.read())["data"]
    return np.stack([np.frombuffer(base64.b64decode(row["embedding"]), np.float32) for row in rows])


async def first_answer(session, process, url, texts):
    deadline = perf_counter() + START_SECONDS
    while process.poll() is None and perf_counter() < deadline:
        with suppress(aiohttp.ClientError):
            return await embed(session, url, texts)
        await asyncio.sleep(0.3)
    raise RuntimeError(f"{process.args[0]} did not answer")


async def closed_loop(session, url, texts, count, seconds):
    latencies = []
    start = last = perf_counter()
    while last < start + seconds:
        await embed(session, url, list(islice(texts, count)))
        latencies.append(perf_counter() - last)
        last = perf_counter()
    return Timing(latencies, last - start)


async def load(session, url, count, arguments):
    """Every contender gets the same sentences in the same order."""
    for seconds in (arguments.seconds * WARM_UP_SHARE, arguments.seconds):
        texts = cycle(sentences())
        callers = [closed_loop(session, url, texts, count, seconds) for _ in range(arguments.callers)]
        timings = await asyncio.gather(*callers)
    return summarise(timings)


async def compare(servers, arguments):
    async with aiohttp.ClientSession() as session:
        answers = {
            name: await first_answer(session, *each, sentences()[:32]) for name, each in servers.items()
        }
        for name, answer in answers.items():
            cosine = (answer * answers["clinfer"]).sum(axis=1).min()
            assert cosine > LEAST_COSINE, f"{name} and clinfer differ: the least cosine is {cosine}"
        print(
            "| sentences in a request | server | sentences/s | median ms | p99 ms | against the best peer |"
        )
        print("| --- | --- | --- | --- | --- | --- |")
        for count in arguments.sentences:
            reports = {name: [] for name in servers}
            for _ in range(arguments.rounds):
                for name, (_, url) in servers.items():
                    reports[name].append(await load(session, url, count, arguments))
            figures = {
                name: [
                    median(getattr(r, key) for r in own)
                    for key in ("requests_per_second", "p50_ms", "p99_ms")
                ]
                for name, own in reports.items()
            }
            best = max((rate for name, (rate, _, _) in figures.items() if name != "clinfer"), default=np.nan)
            for name, (rate, p50, p99) in figures.items():
                row = (
                    f"| {count} | {name} | {rate * count:,.0f} | {p50:.0f} | {p99:.0f} | {rate / best:.2f}x |"
                )
                print(row, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="a sentence-transformers folder: one ONNX file, mean pooling"
    )
    parser.add_argument("--llama-server", help="llama.cpp's program")
    parser.add_argument("--gguf", help="the same model for it, in float32")
    parser.add_argument("--llama-options", default="", help="more of its options")
    parser.add_argument("--infinity", help="the program infinity_emb")
    parser.add_argument("--workers", type=int, default=0, help="clinfer's front ends")
    parser.add_argument("--callers", type=int, default=16)
    parser.add_argument("--sentences", type=int, nargs="+", default=[1, 8], help="in a request")
    parser.add_argument("--seconds", type=float, default=5.0, help="for each contender in each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = {
            name: stack.enter_context(serving(name, command, scratch))
            for name, command in commands(arguments, scratch).items()
        }
        asyncio.run(compare(servers, arguments))


if __name__ == "__main__":
    main()
