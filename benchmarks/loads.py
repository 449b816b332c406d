"""Load times from an empty cache and from a warm one, and the server's memory afterwards.

python -m benchmarks.loads FOLDER [--only NAME ...]
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

from tests.servers import ServerProcess


def resident_mb(server):
    return psutil.Process(server.process.pid).memory_info().rss / 1e6


def upload_seconds(serve, model):
    with serve() as server, server.connect() as client:
        started = time.perf_counter()
        client.load_network(model)
        return time.perf_counter() - started


def measure(model, idle_mb):
    """Each of the three loads has a new server."""
    with tempfile.TemporaryDirectory() as cache:
        env = {"XDG_CACHE_HOME": cache, "CUDA_CACHE_PATH": cache}
        serve = partial(ServerProcess, "--backends", "opencl", env=env)
        cold, warm = upload_seconds(serve, model), upload_seconds(serve, model)
        started = time.perf_counter()
        with serve(model) as server:
            ready = time.perf_counter() - started
            with server.connect() as client:
                info = client.network(model.stem).info
            needed, held = (info.weight_bytes + info.arena_bytes) / 1e6, resident_mb(server) - idle_mb
    print(f"| {model.stem} | {cold:.1f} | {warm:.1f} | {ready:.1f} | {needed:.0f} | {held:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    arguments = parser.parse_args()
    with ServerProcess("--backends", "opencl") as server:
        idle_mb = resident_mb(server)
    print(f"A server with no network holds {idle_mb:.0f} MB.\n")
    print(
        "| model | cold load s | warm load s | restart to ready s | weights + arena MB | resident MB added |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for model in sorted(arguments.folder.iterdir()):
        if model.suffix in (".onnx", ".tflite") and model.stem in (arguments.only or [model.stem]):
            measure(model, idle_mb)


if __name__ == "__main__":
    main()
