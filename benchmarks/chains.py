"""From a camera's frame to boxes: as one chain, and with the steps around the detector in the client.

python -m benchmarks.chains face_detection.tflite photograph.jpg     # needs opencv-python-headless
"""

import argparse
import time
from functools import partial

import cv2
import numpy as np
import psutil
from ai_edge_litert.interpreter import Interpreter

from benchmarks.comparison import take_turns
from examples.camera_boxes import LEAST_SCORE, MOST_FACES, MOST_OVERLAP, SIDE, anchors, face_finder
from tests.servers import ServerProcess

ANCHORS = anchors()


def in_client(frame, square, detect):
    """The same steps with OpenCV and NumPy. `detect` reads `square`."""
    scale = SIDE / max(frame.shape[:2])
    rows, columns = (round(size * scale) for size in frame.shape[:2])
    np.subtract(cv2.resize(frame, (columns, rows)) / np.float32(127.5), 1, out=square[0, :rows, :columns])
    found = detect()
    logits = found["classificators"].reshape(-1)
    likely = np.flatnonzero(logits > np.log(LEAST_SCORE / (1 - LEAST_SCORE)))
    boxes, scores = found["regressors"][0, likely, :4], 1 / (1 + np.exp(-logits[likely]))
    boxes[:, :2] += ANCHORS[likely]
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]])
    kept = np.intp(cv2.dnn.NMSBoxes(corners, scores, LEAST_SCORE, MOST_OVERLAP))[:MOST_FACES]
    return {"boxes": boxes[kept] / scale, "scores": scores[kept]}


def with_litert(path, square):
    interpreter = Interpreter(path, num_threads=len(psutil.Process().cpu_affinity()))
    interpreter.allocate_tensors()
    [given], results = interpreter.get_input_details(), interpreter.get_output_details()

    def detect():
        interpreter.set_tensor(given["index"], square)
        interpreter.invoke()
        return {each["name"]: interpreter.get_tensor(each["index"]) for each in results}

    return detect


def measure(client, arguments, width, height):
    frame = cv2.resize(cv2.imread(arguments.photograph, cv2.IMREAD_COLOR_RGB), (width, height))
    chain = client.load_network(face_finder(arguments.detector, width, height), name="chain").bind()
    bare = client.load_network(arguments.detector).bind()
    chain.inputs["frame"][0], square = frame, bare.inputs["input"]
    square[...] = -1
    calls = {
        "chain": chain.run,
        "client": partial(in_client, frame, square, bare.run),
        "litert": partial(in_client, frame, square, with_litert(arguments.detector, square)),
        "detector": bare.run,
    }
    expected = calls["litert"]()["boxes"]
    assert len(expected), "the photograph shows no face"
    for name in ("chain", "client"):
        np.testing.assert_allclose(calls[name]()["boxes"], expected, atol=width / 200)
    take_turns(calls, 1, arguments.seconds)
    time.sleep(arguments.settle)  # for kernels that are compiled once a shape is hot
    times = take_turns(calls, arguments.rounds, arguments.seconds)
    print(f"| {width}x{height} | {' | '.join(f'{ms:.3f}' for ms in times.values())} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("detector")
    parser.add_argument("photograph")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3)
    parser.add_argument("--settle", type=float, default=3)
    arguments = parser.parse_args()
    with ServerProcess("--backends", "opencl") as server, server.connect() as client:
        print("| frame | chain ms | steps in the client ms | LiteRT in process ms | detector alone ms |")
        print("| --- | --- | --- | --- | --- |")
        for size in ((640, 480), (1920, 1080)):
            measure(client, arguments, *size)


if __name__ == "__main__":
    main()
