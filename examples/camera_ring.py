"""A camera loop over a ring of shared buffers: one frame is filled while earlier ones are in flight.

clinfer serve &
python examples/camera_ring.py [ADDRESS]
"""

import sys
from collections import deque
from itertools import cycle

import numpy as np

import clinfer

HEIGHT, WIDTH = 480, 640
SLOTS, FRAMES = 3, 12


def brightest_column():
    graph = clinfer.Graph()
    frame = graph.input("frame", (HEIGHT, WIDTH))
    graph.output("columns", graph.op("ReduceMax", frame, graph.constant([0], "int64"), keepdims=0))
    return graph


def capture(number, into):
    """Stands for a camera that writes straight into the buffer: a spot moves to the right."""
    into[...] = 0
    into[HEIGHT // 2, 50 * number] = 1


def show(number, outputs):
    print(f"frame {number}: the spot is in column {np.argmax(outputs.result()['columns'])}")


with clinfer.connect(*sys.argv[1:], wait=30) as client:
    net = client.load_network(brightest_column())
    ring = cycle([net.bind() for _ in range(SLOTS)])
    in_flight = deque()
    for number in range(FRAMES):
        if len(in_flight) == SLOTS:  # the next slot is the oldest in flight
            show(*in_flight.popleft())
        slot = next(ring)
        capture(number, slot.inputs["frame"])
        in_flight.append((number, slot.submit()))
    for frame in in_flight:
        show(*frame)
    net.unload()
