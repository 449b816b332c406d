"""What timing each kernel costs a run, through a server and shared memory.

python -m benchmarks.profiling MODEL ...
"""

import argparse
from pathlib import Path

from benchmarks.comparison import take_turns
from clinfer.shapes import guess_shape
from clinfer_server.runtime.profiling.profiler import SAMPLE_PERIOD
from tests.servers import ServerProcess


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    print(f"| model | plain ms | timed ms | cost at one run in {SAMPLE_PERIOD} |\n" + "| --- " * 4 + "|")
    for path in parser.parse_args().models:
        with ServerProcess("--backends", "opencl") as server, server.connect() as client:
            shapes = {info.name: guess_shape(info) for info in client.validate_network(path).inputs}
            networks = [client.load_network(path, name=name, shapes=[shapes]) for name in ("plain", "timed")]
            runs = {network.name: network.bind(shapes).run for network in networks}
            with networks[1].profile():
                plain, timed = take_turns(runs, 4, 0.2).values()
        print(f"| {path.stem} | {plain:.2f} | {timed:.2f} | {(timed / plain - 1) / SAMPLE_PERIOD:.2%} |")


if __name__ == "__main__":
    main()
