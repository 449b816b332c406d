"""Branches and empty tensors combine in more ways than can be compiled, so the rare ones fall back."""

import numpy as np
import pytest

from clinfer_server import Runtime
from clinfer_server.backends.opencl.execution import executable
from tests.onnx_text import parse
from tests.opencl.harness import assert_close, noise, reference

COUNT = 5
WEIGHTS = {f"w{i}": noise(4, 4, seed=i) for i in range(COUNT)}


def gated():
    layers = (
        f"""g{i} = Gather(open, i{i}); x{i + 1} = If(g{i}) <
            then_branch = a () => (float[2,4] p{i}) {{ p{i} = MatMul(x{i}, w{i}) }},
            else_branch = b () => (float[2,4] q{i}) {{ q{i} = Identity(x{i}) }}>"""
        for i in range(COUNT)
    )
    text = f"g (float[2,4] x0, bool[{COUNT}] open) => (float[2,4] x{COUNT}) {{ {' '.join(layers)} }}"
    model = parse(text, **WEIGHTS, **{f"i{i}": i for i in range(COUNT)})
    return model, lambda flags: {"x0": noise(2, 4), "open": flags}


def experts():
    inputs = ", ".join(f"float[n{i},4] x{i}" for i in range(COUNT))
    layers = " ".join(f"y{i} = MatMul(x{i}, w{i})" for i in range(COUNT))
    parts = ", ".join(f"y{i}" for i in range(COUNT))
    model = parse(f"g ({inputs}) => (float[m,4] y) {{ {layers} y = Concat<axis=0>({parts}) }}", **WEIGHTS)
    return model, lambda flags: {f"x{i}": noise(2 * int(flag), 4) for i, flag in enumerate(flags)}


@pytest.mark.parametrize("case", [gated, experts])
@pytest.mark.parametrize(("backends", "compiles"), [(["opencl", "cpu"], 2), (["opencl"], 4)])
def test_combinations_stop_compiling_if_another_backend_can_take_them(case, backends, compiles, monkeypatch):
    monkeypatch.setattr(executable, "MAX_VALUE_TEMPLATES", 2)
    compile_, calls = executable.OpenCLExecutable._compile, []
    model, feeds_for = case()
    model = model.SerializeToString()
    with Runtime() as runtime:
        net = runtime.load_network(model, backends=backends)
        net.run(feeds_for(np.ones(COUNT, bool)))
        monkeypatch.setattr(
            executable.OpenCLExecutable, "_compile", lambda *a, **k: calls.append(1) or compile_(*a, **k)
        )
        for closed in [0, 1, 2, 3, 0, 3]:
            feeds = feeds_for(np.arange(COUNT) != closed)
            assert_close(net.run(feeds), reference(model)(feeds))
    assert len(calls) == compiles
