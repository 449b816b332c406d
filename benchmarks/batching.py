"""What batching gains: many clients of one image each, through shared memory, with it off and on.

python -m benchmarks.batching resnet50.onnx [--clients 16]
"""

import argparse
import json
import subprocess
from pathlib import Path

from tests.servers import COMMAND, ServerProcess


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model whose only open size is its first")
    parser.add_argument("--clients", type=int, default=16)
    options = parser.parse_args()
    with ServerProcess() as server, server.connect() as client:
        inputs = client.validate_network(options.model).inputs
        shapes = [{info.name: (1, *info.shape[1:]) for info in inputs}]
        for name, max_batch in (("alone", 0), ("batched", options.clients)):
            client.load_network(
                options.model, name=name, backends=["opencl"], shapes=shapes, max_batch=max_batch
            )
        print("| network | clients | requests a second | median, ms | p99, ms |\n" + "| --- " * 5 + "|")
        load = ["--transport", "shared", "--concurrency", f"1,{options.clients}", "--seconds", "2", "--json"]
        for name in ("alone", "batched"):
            rows = subprocess.check_output([*COMMAND, "bench", name, "--address", server.address, *load])
            for clients, row in zip((1, options.clients), json.loads(rows), strict=True):
                figures = "{requests_per_second:,.0f} | {p50_ms:.2f} | {p99_ms:.2f}".format(**row)
                print(f"| {name} | {clients} | {figures} |")


if __name__ == "__main__":
    main()
