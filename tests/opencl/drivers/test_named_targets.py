"""Every named device's kernels, on whichever driver `make test-drivers` has put in place."""

from functools import cache

import numpy as np
import pytest

import clinfer
from clinfer_server.backends.opencl.execution.target_check import check
from clinfer_server.backends.opencl.targets.gpu.features import FLOAT16
from clinfer_server.backends.opencl.targets.named_devices import NAMED_DEVICES, named_target
from tests.opencl.harness import as_device, assert_close, noise, prepare, reference, run

pytestmark = pytest.mark.drivers

RICHEST_OF_EACH_ROW = {
    named_target(name).row: name
    for name in sorted(NAMED_DEVICES, key=lambda name: len(named_target(name).hardware.features))
    if NAMED_DEVICES[name].is_mesa or "intel" in name  # the others' instructions are only on their GPUs
}


@cache
def sample():
    """Convolutions, attention, a row reduction and an 8-bit matmul, with no size a multiple of a tile."""
    graph = clinfer.Graph()
    image = graph.input("image", (1, 15, 13, 24))
    image = graph.relu(graph.conv(image, noise(40, 3, 3, 24) / 15, noise(40), padding=1, layout="NHWC"))
    graph.output("windows", graph.conv(image, noise(40, 3, 3, 1), groups=40, stride=2, layout="NHWC"))
    q, k, v = (graph.input(name, (2, 45, 32)) for name in "qkv")
    graph.output("attention", graph.softmax(q @ graph.op("Transpose", k, perm=[0, 2, 1]) / 6) @ v)
    weights = (noise(72, 20) * 40).clip(-64, 63).astype(np.int8)  # ONNX Runtime saturates larger products
    graph.output("integers", graph.op("MatMulInteger", graph.input("bytes", (37, 72), "uint8"), weights))
    feeds = {name: noise(2, 45, 32, seed=seed) for seed, name in enumerate("qkv")}
    feeds |= {
        "image": noise(1, 15, 13, 24),
        "bytes": (noise(37, 72) * 50 + 128).clip(0, 255).astype(np.uint8),
    }
    model = graph.to_onnx()
    return model, feeds, reference(model)(feeds)


@pytest.mark.parametrize("name", NAMED_DEVICES)
def test_the_sample_is_right(portable, name):
    """To halve the time, it is in fp16 on a driver that computes in half, and in fp32 on another."""
    precision, tolerance = ("fp16", 1e-2) if FLOAT16 in portable.target.hardware.features else ("fp32", 1e-4)
    model, feeds, expected = sample()
    with prepare(as_device(portable, name), model, precision=precision) as executable:
        found = run(executable, feeds)
    assert_close(found, expected, tolerance)
    np.testing.assert_array_equal(found["integers"], expected["integers"])


@pytest.mark.parametrize("name", RICHEST_OF_EACH_ROW.values())
def test_every_feature_passes_its_known_answers(portable, name):
    verdict, _, dropped = check(portable.context, as_device(portable, name).target)
    assert (verdict.outcome, dropped) == ("passed", {}), verdict.reason
