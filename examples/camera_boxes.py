"""A camera sends uint8 frames and gets boxes: resizing, a face detector and its decoding are one network.

clinfer serve &
ffmpeg -loglevel error -f v4l2 -i /dev/video0 -s 640x480 -pix_fmt rgb24 -f rawvideo - |
    python examples/camera_boxes.py face_detection_short_range.tflite --size 640x480

The detector is MediaPipe's short-range BlazeFace, which is in the wheel of `mediapipe` 0.10.14.
"""

import argparse
import sys
from itertools import count

import numpy as np

import clinfer

SIDE = 128
MOST_FACES, LEAST_SCORE, MOST_OVERLAP = 16, 0.5, 0.3


def anchors():
    """The centre, in the detector's pixels, that each of its 896 rows is relative to."""
    grids = ((np.indices((SIDE // step,) * 2)[::-1].reshape(2, -1).T + 0.5) * step for step in (8, 16))
    return np.float32(np.concatenate([grid.repeat(n, 0) for grid, n in zip(grids, (2, 6), strict=True)]))


def face_finder(detector, width, height):
    graph = clinfer.Graph()
    frame = graph.input("frame", (1, height, width, 3), "uint8")

    # Shrink the frame to fit the detector's square, and fill the rest with black.
    scale = SIDE / max(width, height)
    rows, columns = round(height * scale), round(width * scale)
    pixels = graph.op("Cast", frame, to=np.float32)
    small = graph.op("Resize", pixels, None, None, [1, rows, columns, 3], mode="linear")
    square = graph.op("Pad", small, [0, 0, 0, 0, 0, SIDE - rows, SIDE - columns, 0])

    found = graph.call(detector, {"input": square / 127.5 - 1}, name="detector")

    # A row starts with a box's centre and size. Of boxes that overlap, the best is kept.
    boxes = graph.op("Slice", found["regressors"], [0], [4], [2]) + np.pad(anchors(), ((0, 0), (0, 2)))
    scores = graph.sigmoid(graph.reshape(found["classificators"], (1, 1, -1)))
    limits = [MOST_FACES], [MOST_OVERLAP], [LEAST_SCORE]
    kept = graph.op(
        "Gather", graph.op("NonMaxSuppression", boxes, scores, *limits, center_point_box=1), 2, axis=1
    )
    graph.output("boxes", graph.op("Gather", graph.reshape(boxes, (-1, 4)), kept) / scale)
    graph.output("scores", graph.op("Gather", graph.reshape(scores, (-1,)), kept))
    return graph


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("detector")
    parser.add_argument("--size", default="640x480")
    parser.add_argument("--address", default="127.0.0.1:8001")
    arguments = parser.parse_args()
    width, height = map(int, arguments.size.split("x"))

    with clinfer.connect(arguments.address, wait=30) as client:
        net = client.load_network(face_finder(arguments.detector, width, height), name="faces")
        io = net.bind()
        frame = io.inputs["frame"]
        for number in count():
            if sys.stdin.buffer.readinto(frame) < frame.nbytes:  # straight into shared memory
                break
            faces = io.run()
            for (x, y, w, h), score in zip(faces["boxes"], faces["scores"], strict=True):
                print(f"frame {number}: {w:.0f}x{h:.0f} around ({x:.0f}, {y:.0f}), {score:.0%}", flush=True)


if __name__ == "__main__":
    main()
