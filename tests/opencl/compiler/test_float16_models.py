"""Models whose tensors are float16: what is stored as such, and what is converted."""

import numpy as np
import pytest

from clinfer_server.backends.opencl.compiler.ir.tensor import Constant
from tests.opencl.harness import assert_close, is_cpu, noise, prepare, reference, run
from tests.passes.fused_models import fused_model


def half(*shape, seed=0):
    return noise(*shape, seed=seed).astype(np.float16)


FEEDS = {"x": half(2, 20, 32)}
LAYERS = fused_model(
    """a = MatMul(x, w); b = ms.BiasGelu(a, g); c = MatMul(b, w); d = ms.SkipLayerNormalization(c, x, g, g);
    t = Transpose<perm=[0,2,1]>(d); y = ms.FusedMatMul<alpha=0.01>(t, d)""",
    FEEDS,
    "float16 y",
    w=half(32, 32) / 4,
    g=half(32),
)


def test_float16_layers_are_right(backend):
    with prepare(backend, LAYERS) as executable:
        assert_close(run(executable, FEEDS), reference(LAYERS)(FEEDS), 5e-3)


def test_a_cpu_stores_only_ports_and_weights_as_float16(native):
    if not is_cpu(native):
        pytest.skip("the device is not a CPU")
    with prepare(native, LAYERS) as executable:
        scheduled = executable.schedule(list(FEEDS.values()), exact=True)
    read = {tensor for spec in scheduled.specs for tensor in spec.sketch.inputs}
    halves = {tensor for tensor in read if scheduled.stored_as(tensor) == np.float16}
    assert {tensor for tensor in halves if not isinstance(tensor, Constant)} == set(scheduled.inputs)
    assert any(isinstance(tensor, Constant) for tensor in halves)
    assert [scheduled.stored_as(y) for y in scheduled.outputs] == [np.float16]


def test_a_cpu_transforms_float16_filters(native):
    if not is_cpu(native):
        pytest.skip("the device is not a CPU")
    feeds = {"x": half(1, 64, 24, 24)}
    body = "r = Relu(x); c = Conv<pads=[1,1,1,1]>(r, w); y = Conv(c, v)"
    model = fused_model(body, feeds, "float16 y", w=half(64, 64, 3, 3) / 24, v=half(16, 64, 1, 1))
    with prepare(native, model) as executable:
        specs = executable.schedule(list(feeds.values()), exact=True).specs
        assert any("winograd" in tensor.method for spec in specs for tensor in spec.sketch.values)
        assert_close(run(executable, feeds, specialise=True), reference(model)(feeds), 3e-3)
