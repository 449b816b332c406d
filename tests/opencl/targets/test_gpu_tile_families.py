"""The matmul kernels of each tile family, on whatever device the tests have."""

from dataclasses import replace

import numpy as np
import pytest

import clinfer
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.protocol import HostTensor
from tests.opencl.harness import assert_close, noise, prepare, reference, run, with_target


def with_family(portable, name, **hardware):
    return with_target(portable, replace(portable.target, tile_family=name), **hardware)


def random_products(seed):
    """A convolution, a product with weights and one without, of sizes that fill no tile. Also its inputs."""
    rng = np.random.default_rng(seed)
    channels, filters, columns = (int(rng.choice([3, 8, 17, 40, 72])) for _ in range(3))
    x = noise(2, channels, *map(int, rng.integers(3, 8, 2)))
    graph = clinfer.Graph()
    given = graph.input("x", ("batch", channels, "height", "width"))
    taps, stride, groups = map(int, rng.choice([(1, 1, 1), (3, 1, 1), (3, 2, 1), (2, 1, 2)]))
    first = graph.relu(graph.conv(given, noise(32, channels, 1, 1) / channels**0.5))
    weights = noise(filters * groups, 32 // groups, taps, taps) / (5 * taps)
    image = graph.conv(first, weights, stride=stride, padding=taps // 2, groups=groups)
    rows = graph.op("Transpose", graph.op("Reshape", image, np.int64([0, 0, -1])), perm=[0, 2, 1])
    y = rows @ (noise(filters * groups, columns) / filters**0.5) + noise(columns)
    graph.output("y", (y @ graph.op("Transpose", y, perm=[0, 2, 1]) / columns) @ y)
    return graph.to_onnx(), {"x": x}


def run_random_variants(executable, feeds, seed, exact):
    """The outputs, and the kernels that gave them."""
    rng, arrays = np.random.default_rng(seed), list(feeds.values())
    scheduled = executable.schedule(arrays, exact=exact)
    kernels = [generate(spec, int(rng.integers(generate(spec).grid.variants))) for spec in scheduled.specs]
    plan = executable.instantiate(executable.build(scheduled, kernels), arrays)
    return {"y": plan.run(list(map(HostTensor, arrays)), [None]).outputs[0]}, kernels


@pytest.mark.parametrize("seed", range(2))
def test_any_register_tiling_is_right(portable, seed):
    model, feeds = random_products(seed)
    with prepare(with_family(portable, "registers"), model) as executable:
        found, kernels = run_random_variants(executable, feeds, seed, exact=seed % 2)
    assert sum("register tiles" in kernel.grid.method for kernel in kernels) == 5
    assert_close(found, reference(model)(feeds))


@pytest.mark.parametrize(("group_size", "dtype"), [(1, np.float32), (7, np.int32)])
def test_the_last_resort_needs_no_local_memory_and_takes_any_group_size(portable, group_size, dtype):
    x, weights = ((noise(*shape) * 9).astype(dtype) for shape in [(13, 22), (22, 11)])
    graph = clinfer.Graph()
    graph.output("y", graph.input("x", x.shape, dtype) @ weights)
    backend = with_target(portable, max_group_size=group_size, local_memory=0)
    with prepare(backend, graph.to_onnx()) as executable:
        (kernel,) = map(generate, executable.schedule([x], exact=True).specs)
        assert (kernel.grid.group_size, kernel.local_bytes) == (group_size, 0)
        assert "barrier" not in kernel.body
        assert_close(run(executable, {"x": x}), {"y": x @ weights})
