"""RoiAlign with as many samples as each box asks for."""

import numpy as np
import pytest

import clinfer
from tests.opencl.harness import assert_close, noise, prepare, reference, run


@pytest.fixture(scope="module")
def model():
    g = clinfer.Graph(opset=21)
    inputs = g.input("x", (2, 19, "h", "w")), g.input("boxes", ("n", 4)), g.input("images", ("n",), np.int64)
    unshifted = {"coordinate_transformation_mode": "output_half_pixel", "spatial_scale": 0.5}
    return g.to_onnx(
        {
            "avg": g.op("RoiAlign", *inputs, output_height=4, output_width=2),
            "max": g.op("RoiAlign", *inputs, output_height=2, output_width=4, mode="max", **unshifted),
        }
    )


def feeds(x, boxes):
    return {"x": x, "boxes": np.float32(boxes), "images": np.arange(len(boxes)) % 2}


def test_any_boxes_take_the_same_kernels(backend, model):
    rng, expected = np.random.default_rng(0), reference(model)
    with prepare(backend, model) as executable:
        run(executable, feeds(noise(2, 19, 8, 8), [[0, 0, 4, 4]] * 2))
        programs = backend.statistics.cache_misses + backend.statistics.cache_hits
        for count, height, width, reach in [(40, 9, 13, 10), (31, 16, 5, 30), (7, 3, 4, 150), (1, 16, 16, 3)]:
            boxes = np.sort(rng.uniform(-reach, reach + 10, (count, 2, 2)), axis=1).reshape(count, 4)
            for x in (noise(2, 19, height, width), -np.abs(noise(2, 19, height, width))):
                assert_close(run(executable, feeds(x, boxes)), expected(feeds(x, boxes)))
        assert backend.statistics.cache_misses + backend.statistics.cache_hits == programs


def test_a_box_costs_no_more_than_the_image(backend, model):
    wild = [[0, 0, 6000, 6000], [-1e9, -1e9, 1e9, 1e9], [0, 0, 3e38, 3e38], [1e9, 1e9, 2e9, 2e9]]
    wild += [[0, 0, np.inf, np.inf], [9, 9, 2, 2], [4, 4, 4, 4], [0, np.nan, 4, 4], [-np.inf, 0, np.inf, 4]]
    with prepare(backend, model) as executable:
        found = run(executable, feeds(np.ones((2, 19, 16, 16), np.float32), wild))
        with pytest.raises(clinfer.errors.InvalidArgumentError, match="out of range"):
            run(executable, feeds(noise(2, 19, 16, 16), [[1e9, 1e9, 2e9, 2e9]]) | {"images": np.int64([2])})
    expected = np.zeros((len(wild), 19, 4, 2))
    expected[0, :, 0, 0] = 17 * 17 / (1500 * 3000)
    np.testing.assert_allclose(found["avg"][:7], expected[:7], rtol=1e-6, atol=1e-12)
    assert np.isnan(found["avg"][7]).all()
    assert ((found["max"] >= 0) & (found["max"] <= 1)).all()
