"""A driver that allows a kernel less than the device's limits. `kernel_limits.c` makes the real one so."""

from contextlib import contextmanager

import pytest

import clinfer
from clinfer_server.backends.opencl.device.discovery import select_device
from tests import layers
from tests.opencl.harness import assert_close, noise, reference
from tests.servers import ServerProcess

pytestmark = pytest.mark.skipif(
    "NVIDIA" in select_device(None).platform, reason="its compiler makes each kernel fit, so none is tried"
)


class SmallDriver:
    """A server with the portable target, and a cache of its own, since that remembers the limits."""

    def __init__(self, folder):
        self._folder, self._count = folder, 0
        env = {"OPENCL_LAYERS": layers.compiled("kernel_limits.c", folder), "LIMITS": str(folder)}
        self.server = ServerProcess("--portable", env=env | {"XDG_CACHE_HOME": str(folder / "cache")})

    @property
    def builds(self):
        return (self._folder / "builds").stat().st_size

    @property
    def saved_limits(self):
        return set(self._folder.glob("cache/clinfer/tunings/*"))

    @contextmanager
    def allowing(self, name, number):
        (limit := self._folder / name).write_text(str(number))
        try:
            yield
        finally:
            limit.unlink()

    def check(self, graph, **feeds):
        """Load the graph and compare its answer. Gives the network's description, and the builds it took."""
        before = self.builds
        with self.server.connect() as client:
            network = client.load_network(graph, name="network")
            assert_close(dict(network.run(feeds)), reference(graph.to_onnx())(feeds))
            network.unload()
        return network.info, self.builds - before


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    driver = SmallDriver(tmp_path_factory.mktemp("limits"))
    with driver.server:
        yield driver


def one_layer(shape, function):
    graph = clinfer.Graph()
    graph.output("y", function(graph, graph.input("x", shape)))
    return graph


def doubling(length):
    return one_layer((length,), lambda graph, x: x * 2.0), noise(length)


def row_sums(length):
    return one_layer((2, length), lambda graph, x: graph.op("ReduceSum", x, [1])), noise(2, length)


@pytest.mark.parametrize(("limit", "length"), [("reported items", 1001), ("unreported items", 1003)])
def test_a_kernel_without_barriers_is_launched_in_smaller_groups_with_no_second_build(small, limit, length):
    graph, x = doubling(length)
    with small.allowing(limit, 3):
        info, builds = small.check(graph, x=x)
    assert not info.fallbacks
    assert builds == 1


def test_a_matmul_is_generated_again_and_a_warm_load_builds_nothing(small):
    graph = one_layer((9, 12), lambda graph, x: x @ noise(12, 20))
    with small.allowing("reported items", 24):
        (cold, cold_builds), (warm, warm_builds) = (small.check(graph, x=noise(9, 12)) for _ in range(2))
    assert not cold.fallbacks
    assert "register" in cold.placement[0].method
    assert warm.placement == cold.placement
    assert (cold_builds, warm_builds) == (2, 0)


def test_kernels_for_open_sizes_are_generated_again_too(small):
    graph = one_layer(("rows", 200), lambda graph, x: graph.softmax(x))
    with small.allowing("reported items", 12):
        info, _ = small.check(graph, x=noise(3, 200))
    assert not info.fallbacks


def test_local_memory_that_the_driver_adds_is_allowed_for(small):
    graph, x = row_sums(300)
    with small.allowing("added local bytes", 1 << 30):
        info, builds = small.check(graph, x=x)
    assert not info.fallbacks
    assert builds == 2


def test_a_driver_that_exits_on_a_kernel_ends_only_a_build_worker_and_only_once(small):
    graph, x = row_sums(308)
    with small.allowing("fatal local bytes", 0):
        (info, cold_builds), (_, warm_builds) = (small.check(graph, x=x) for _ in range(2))
    assert not info.fallbacks
    assert cold_builds > 1
    assert warm_builds == 0


@pytest.mark.parametrize(
    ("limit", "number", "reason"),
    [
        ("unreported items", 0, "the driver refuses to launch its kernel (OUT_OF_RESOURCES)"),
        ("argument bytes", 100, "its kernel has 128 bytes of arguments; the device allows 100"),
    ],
)
def test_a_node_with_no_kernel_that_fits_goes_to_the_next_backend_for_now(small, limit, number, reason):
    graph, x = doubling(1009)
    with small.allowing(limit, number):
        info, _ = small.check(graph, x=x)
    (found,) = info.fallbacks.values()
    assert reason in found
    info, _ = small.check(graph, x=x)
    assert not info.fallbacks


def test_a_build_that_fails_once_lowers_no_limit(small):
    before, (graph, x) = small.saved_limits, row_sums(316)
    with small.allowing("compiler exits", 1):
        info, builds = small.check(graph, x=x)
    assert (builds, small.saved_limits) == (2, before)
    assert not info.fallbacks


def test_a_launch_that_fails_once_rules_no_kernel_out(small):
    graph, x = doubling(1007)
    with small.allowing("reported items", 1), small.allowing("launch fails", 1):
        info, builds = small.check(graph, x=x)
    assert builds == 1
    assert not info.fallbacks


def test_a_compiler_that_builds_nothing_fails_the_load_and_lowers_no_limit(small):
    graph, x = doubling(1005)
    with small.allowing("working compilers", 0), pytest.raises(clinfer.errors.DeviceError, match="compiler"):
        small.check(graph, x=x)
    assert small.check(graph, x=x)[1] == 1
