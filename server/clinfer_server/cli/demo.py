"""The command `clinfer demo`."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import TYPE_CHECKING, TypeAlias

import clinfer
from clinfer_server.cli import options, output

if TYPE_CHECKING:
    from clinfer.tensor_info import Array

FILES = Path(__file__).with_name("digits")
_READY = re.compile(r"ready: gRPC (\S+), metrics (\S+),")
_COUNTERS = ("clinfer_workloads_total", "clinfer_copied_bytes_total", "clinfer_imported_bytes_total")
_INK = " .:*#@"
_DRAWN = [2, 0, 4, 7]

_Call: TypeAlias = Callable[[dict[str, "Array"]], dict[str, "Array"]]


def demo(device: options.Device = None) -> None:
    """Serve a small network and call it. Tensors go inline, then through shared memory."""
    import numpy as np

    with np.load(FILES / "held_out.npz") as held_out:
        images, labels = held_out["image"], held_out["label"]
    print("Starting a server with a network that reads handwritten digits.", flush=True)
    with (
        _server(device) as (address, metrics_url),
        clinfer.connect(address) as local,
        clinfer.connect(address, transport="grpc") as remote,
    ):
        over_socket, over_grpc = local.network("digits"), remote.network("digits")
        binding = over_socket.bind({"image": (1, 1, 8, 8)})

        def shared(inputs: "dict[str, Array]") -> "dict[str, Array]":
            binding.inputs["image"][...] = inputs["image"]
            return binding.run()

        drawn = images[np.unique(labels, return_index=True)[1][_DRAWN]]
        _draw(drawn, over_socket.run({"image": drawn})["probabilities"])
        ways: dict[str, _Call] = {
            "inline, gRPC": over_grpc.run,
            "inline, local socket": over_socket.run,
            "shared memory": shared,
        }
        print(f"\nOne request for each of {len(images)} images that it was not trained on:\n")
        output.print_table(
            ("tensors", ">right", ">median round trip"),
            [(way, *_classify(call, images, labels)) for way, call in ways.items()],
        )
        print(f"\nFrom {metrics_url}:\n")
        print(*_scrape(metrics_url), sep="\n")
    print(f"\nServe your own model: {_as_typed()} serve MODEL.onnx")


def _as_typed() -> str:
    """After `make demo`, the command is not on the PATH."""
    return (
        "clinfer" if shutil.which("clinfer") else os.path.relpath(Path(sys.executable).with_name("clinfer"))
    )


@contextmanager
def _server(device: str | None) -> Iterator[tuple[str, str]]:
    """A server on free ports. Settings that are meant for the user's own do not reach it."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CLINFER_")}
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-P", "-m", "clinfer_server.cli", "serve", str(FILES / "digits.onnx")]
        command += ["--backends=opencl", "--port=0", "--metrics-port=0", f"--socket={folder}/socket"]
        command += [f"--device={device}"] if device else []
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
            try:
                log = ""
                for line in server.stderr or ():
                    if ready := _READY.search(line):
                        yield ready[1], ready[2]
                        return
                    log += line
                raise clinfer.UnavailableError(
                    f"the server did not start; try `clinfer devices`\n{log.strip()}"
                )
            finally:
                server.terminate()
                server.communicate()


def _draw(images: "Array", probabilities: "Array") -> None:
    shades = (images[:, 0] * (len(_INK) - 1)).round().astype(int)
    print()
    for rows in shades.swapaxes(0, 1):
        print(*("".join(2 * _INK[shade] for shade in row) for row in rows), sep="   ")
    print(*(f"{p.argmax()} ({p.max():.1%})".center(16) for p in probabilities), sep="   ")


def _classify(call: _Call, images: "Array", labels: "Array") -> tuple[str, str]:
    right, seconds = 0, []
    for image, label in zip(images[:, None], labels, strict=True):
        start = perf_counter()
        outputs = call({"image": image})
        seconds.append(perf_counter() - start)
        right += outputs["probabilities"].argmax() == label
    return f"{right} of {len(images)}", f"{median(seconds) * 1e3:.3f} ms"


def _scrape(url: str) -> list[str]:
    from urllib.request import ProxyHandler, build_opener

    with build_opener(ProxyHandler({})).open(url, timeout=30) as reply:
        return [line for line in reply.read().decode().splitlines() if line.startswith(_COUNTERS)]
