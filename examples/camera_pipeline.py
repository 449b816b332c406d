"""Several camera processes share one network. Frames stay in shared memory; only findings are passed on.

clinfer serve &
python examples/camera_pipeline.py
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import clinfer

HEIGHT, WIDTH = 480, 640


def brightest_column():
    graph = clinfer.Graph()
    pixels = graph.op("Cast", graph.input("frame", (HEIGHT, WIDTH), "uint8"), to=1)
    columns = graph.op("ReduceSum", pixels, graph.constant([0], "int64"), keepdims=0)
    graph.output("column", graph.op("ArgMax", columns))
    return graph


def capture(camera, number, into):
    """Stands for a camera that writes straight into the buffer: a bright line moves to the right."""
    into[...] = 16
    into[:, (100 * camera + number) % WIDTH] = 255


def watch(camera, arguments, findings):
    with clinfer.connect(arguments.address) as client:  # each process has a client of its own
        io = client.network("brightest-column").bind()
        for number in range(arguments.frames):
            capture(camera, number, io.inputs["frame"])
            findings.put((camera, number, io.run()["column"].item()))
            time.sleep(1 / arguments.fps)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cameras", type=int, default=2)
    parser.add_argument("--frames", type=int, default=5)
    parser.add_argument("--fps", type=float, default=30)
    parser.add_argument("--address", default="127.0.0.1:8001")
    arguments = parser.parse_args()

    with clinfer.connect(arguments.address, wait=30) as client:
        client.load_network(brightest_column(), name="brightest-column")
    spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    with spawn.Manager() as manager, ProcessPoolExecutor(arguments.cameras, spawn) as pool:
        findings = manager.Queue()
        cameras = [pool.submit(watch, camera, arguments, findings) for camera in range(arguments.cameras)]
        for camera in cameras:
            camera.add_done_callback(lambda _: findings.put(None))
        for _ in cameras:
            for camera, number, column in iter(findings.get, None):
                print(f"camera {camera}, frame {number}: the line is in column {column}", flush=True)
        for camera in cameras:
            camera.result()  # raises what the camera raised


if __name__ == "__main__":
    main()
