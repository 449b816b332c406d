import subprocess
import sys
from pathlib import Path

import numpy as np

import clinfer
from tests.servers import environment

EXAMPLE = Path(__file__).parents[2] / "examples/camera_boxes.py"


def bright_cell_detector():
    """It has BlazeFace's inputs and outputs. Both anchors of a bright 8x8 cell find a box of 12x10 there."""
    graph = clinfer.Graph(opset=18)
    cells = graph.pool(graph.input("input", (1, 128, 128, 3)), "average", 8, layout="NHWC")
    fine = graph.reshape(graph.dense(cells, np.tile([1, 0.5], (3, 1))), (1, 512, 1))
    logits = graph.op("Pad", fine, [0, 0, 0, 0, 384, 0], -9)
    graph.output("classificators", logits)
    graph.output("regressors", logits * 0 + np.pad([1, -1, 12, 10], (0, 12)))
    return graph.to_onnx()


def test_frames_go_in_and_boxes_come_out(server, client, tmp_path):
    (tmp_path / "detector.onnx").write_bytes(bright_cell_detector())
    frames = np.zeros((3, 192, 256, 3), np.uint8)
    frames[0, 32:48, 64:80] = frames[2, 160:176, 0:16] = 255
    frames[2, 0:16, 240:256] = 192
    command = [
        sys.executable,
        EXAMPLE,
        tmp_path / "detector.onnx",
        "--size=256x192",
        "--address",
        server.address,
    ]
    printed = subprocess.check_output(command, input=frames.tobytes(), env=environment(), timeout=120)
    assert printed.decode().splitlines() == [
        "frame 0: 24x20 around (74, 38), 95%",
        "frame 2: 24x20 around (10, 166), 95%",
        "frame 2: 24x20 around (250, 6), 82%",
    ]
    net = client.network("faces")
    assert {workload.backend for workload in net.placement} == {"opencl"}
    net.unload()
