"""A camera's frame is converted and resized in one kernel."""

import numpy as np
import pytest

import clinfer
from tests.opencl.harness import assert_close, prepare, reference, run


@pytest.mark.parametrize("planar", [False, True])
def test_a_frame_is_converted_where_it_is_sampled(backend, planar):
    graph = clinfer.Graph(opset=19)
    pixels = graph.op("Cast", graph.input("frame", (2, "h", "w", 3), "uint8"), to=np.float32)
    x = (pixels / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4]
    x, sizes = (
        (graph.op("Transpose", x, perm=[0, 3, 1, 2]), [2, 3, 11, 21]) if planar else (x, [2, 11, 21, 3])
    )
    model = graph.to_onnx({"y": graph.op("Resize", x, None, None, sizes, mode="linear")})
    with prepare(backend, model) as executable:
        for shape in ((2, 37, 53, 3), (2, 7, 21, 3)):
            feeds = {"frame": np.random.default_rng(0).integers(0, 256, shape, np.uint8)}
            assert_close(run(executable, feeds), reference(model)(feeds))
        assert len(executable.plan([feeds["frame"]]).info.workloads) == 1
