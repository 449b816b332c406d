"""JPEGs a second against the number of front ends, beside callers that decode and resize for themselves.

python -m benchmarks.images [--model FILE] [--photos FOLDER] [--workers 0 1 2 4] [--sizes 500x375 1280x960]

Without --model it exports torchvision's ResNet-50. Without --photos it makes pictures with a photograph's
spectrum, each of its own size.
"""

import argparse
import io
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import clinfer
from clinfer_server.cli.load_generator import WARM_UP_SHARE, LoadGenerator, in_turn, summarise
from tests.servers import ServerProcess, wait_until

PICTURES = 24
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SETTINGS = f"""
[networks.model.image]
layout = "NCHW"
resize = 256
size = [224, 224]
mean = {MEAN}
std = {STD}
"""


def picture(width, height, seed):
    """Noise whose amplitude falls with frequency, so that it compresses as a photograph does."""
    random = np.random.default_rng(seed)
    width, height = (round(side * random.uniform(0.9, 1.1)) for side in (width, height))
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 1 / width
    spectrum = np.fft.rfft2(random.normal(size=(3, height, width))) / frequency**1.25
    planes = np.fft.irfft2(spectrum, (height, width))
    pixels = (planes[0] + 0.3 * planes).transpose(1, 2, 0)
    pixels = (128 + 50 * (pixels - pixels.mean()) / pixels.std()).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def with_pillow(jpeg):
    """The settings' steps, as transformers' image processors take them."""
    image = Image.open(io.BytesIO(jpeg)).convert("RGB")
    width, height = (int(256 * side / min(image.size)) for side in image.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))[top:, left:][:224, :224]
    return ((pixels / np.float32(255) - np.float32(MEAN)) / np.float32(STD)).transpose(2, 0, 1)[None]


def send_jpeg(network, jpeg):
    return network.run({"image": [jpeg]})


def send_tensor(network, jpeg):
    return network.run({network.bare.inputs[0].name: with_pillow(jpeg)})


@contextmanager
def caller(address, send, jpegs, seed):
    with clinfer.connect(address, transport="grpc") as client:
        network = client.network("model")
        yield in_turn([partial(send, network, jpeg) for jpeg in jpegs], seed)


def check(server, jpegs):
    """The largest difference between the two ways, as a share of the largest output."""
    with server.connect(transport="grpc") as client:
        network = client.network("model")
        name = network.outputs[0].name
        ours, theirs = ([send(network, x)[name] for x in jpegs[:4]] for send in (send_jpeg, send_tensor))
    return np.abs(np.subtract(ours, theirs)).max() / np.abs(theirs).max()


def cpu_seconds(processes):
    return np.array([sum(sum(each.cpu_times()[:2]) for each in group) for group in processes])


def measure(server, generator, callers, seconds):
    """Images a second, the median latency, and the cores that each kind of process keeps busy."""
    generator.run(callers, min(seconds, 2))
    wait_until(lambda: not server.metric("clinfer_specialising"), 120)
    clients = [each for each in psutil.Process().children() if each.pid != server.process.pid]
    processes = [[psutil.Process(server.process.pid)], server.front_ends(), clients]
    before = cpu_seconds(processes)
    report = summarise(generator.run(callers, seconds))
    cores = (cpu_seconds(processes) - before) / (seconds * (1 + WARM_UP_SHARE))
    return (
        f"{report.requests_per_second:,.0f} | {report.p50_ms:.1f} | {' | '.join(f'{x:.1f}' for x in cores)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, help="an ONNX file that takes [batch, 3, 224, 224]")
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs")
    parser.add_argument("--sizes", nargs="+", default=["500x375", "1280x960"], metavar="WIDTHxHEIGHT")
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 1, 2, 4, 8, 12])
    parser.add_argument("--callers", type=int, default=48)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--precision", default="fp16")
    arguments = parser.parse_args()
    if arguments.photos:
        sets = {"photos": [path.read_bytes() for path in sorted(arguments.photos.glob("*.jp*g"))]}
    else:
        sets = {
            x: [picture(*map(int, x.split("x")), seed) for seed in range(PICTURES)] for x in arguments.sizes
        }
    for name, jpegs in sets.items():
        print(f"{name}: {len(jpegs)} JPEGs of {np.mean(list(map(len, jpegs))) / 1e3:.0f} KB on average")

    with tempfile.TemporaryDirectory() as folder, LoadGenerator(arguments.callers) as generator:
        model = arguments.model or Path(folder, "resnet50.onnx")
        if not arguments.model:
            subprocess.run([sys.executable, "-m", "benchmarks.gpu_models", folder, "resnet50"], check=True)
        (settings := Path(folder, "settings.toml")).write_text(SETTINGS)
        options = [f"model={model}", "--config", settings, "--precision", arguments.precision]
        print("\n| images | workers | sent as | a second | p50 ms | engine | front ends | callers | error |")
        print("| --- " * 9 + "|")
        for workers in arguments.workers:
            with ServerProcess(*options, "--backends", "opencl", "--workers", workers) as server:
                ways = {"JPEG": send_jpeg} | (
                    {"tensor": send_tensor} if workers == arguments.workers[-1] else {}
                )
                for name, jpegs in sets.items():
                    error = check(server, jpegs)
                    for way, send in ways.items():
                        callers = [
                            partial(caller, server.address, send, jpegs, i) for i in range(arguments.callers)
                        ]
                        row = measure(server, generator, callers, arguments.seconds)
                        print(f"| {name} | {workers} | {way} | {row} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
