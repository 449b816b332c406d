"""Nothing that is made for a shape or a value piles up."""

import gc
import itertools
import tracemalloc
import weakref

import numpy as np
import pytest

from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.execution.plan_cache import MAX_TEMPLATES
from tests.onnx_text import parse
from tests.opencl.harness import assert_close, noise, prepare, run


def model_of(text, **constants):
    return parse(text, 20, **constants).SerializeToString()


def as_pairs(z):
    return np.stack([z.real, z.imag], axis=-1)


def held_on_host():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


@pytest.fixture
def tracing():
    tracemalloc.start()
    yield
    tracemalloc.stop()


def test_two_templates_and_no_weights_serve_every_fourier_length(backend):
    with prepare(backend, model_of("g (float[1,n,1] x) => (float[1,n,2] y) { y = DFT(x) }")) as executable:
        templates = set()
        for length in (3001, 1, 2, 3, 64, 509, 512, 513, 514, 1024, 3011, 50021):
            x = noise(1, length, 1)
            expected = as_pairs(np.fft.fft(x[..., 0])).astype(np.float32)
            assert_close(run(executable, {"x": x}), {"y": expected}, 1e-5)
            plan = executable.plan([x])
            assert plan.info.weight_bytes < 1000
            assert plan.info.arena_bytes < max(length * 250, 5 << 20)
            templates.add(plan.compiled)
        assert len(templates) == 2


@pytest.mark.parametrize(("length", "is_open"), [(1031, False), (1200, False), (1031, True), (46, True)])
def test_a_one_sided_inverse_needs_no_square_table(native, length, is_open):
    inputs, constants = (", int64 n", {}) if is_open else ("", {"n": np.int64(length)})
    text = f"g (float[2,550,2] x{inputs}) => (float[] y) {{ y = DFT<inverse=1, onesided=1>(x, n) }}"
    feeds = {"x": noise(2, 550, 2), "n": np.array(length)}
    expected = np.fft.irfft(feeds["x"][..., 0] + 1j * feeds["x"][..., 1], length)[..., None]
    with prepare(native, model_of(text, **constants)) as executable:
        assert_close(run(executable, feeds), {"y": expected.astype(np.float32)}, 1e-5)
        assert executable.device_bytes < 1 << 20


def test_a_thousand_values_leave_memory_level(native, tracing):
    text = """g (float[1,1,40,40] x, int64[2] a, float[4] s) => (float[] y) {
        c = Slice(x, a, b, axes); y = Resize<mode="linear">(c, "", s) }"""
    x, random = noise(1, 1, 40, 40), np.random.default_rng(0)
    with prepare(native, model_of(text, b=np.array([40, 40]), axes=np.array([2, 3]))) as executable:
        run(executable, {"x": x, "a": np.array([0, 0]), "s": np.float32([1, 1, 2, 2])})
        compiled = native.context.statistics.cache_hits, native.context.statistics.cache_misses
        on_device = executable.device_bytes
        for count in range(1000):
            scales = np.float32([1, 1, *random.uniform(0.5, 2, 2)])
            run(executable, {"x": x, "a": random.integers(0, 30, 2), "s": scales})
            if count == 400:
                on_host = held_on_host()
        assert held_on_host() - on_host < 100_000
        assert executable.device_bytes == on_device
        assert (native.context.statistics.cache_hits, native.context.statistics.cache_misses) == compiled


def test_weights_go_with_their_last_template(native):
    """Each length has a table of its own."""
    text = "g (float[1,n,1] x) => (float[1,n,2] y) { y = DFT(x) }"
    with prepare(native, model_of(text)) as executable:
        before = native.context.memory.used
        scheduled = executable.schedule([noise(1, 300, 1)], exact=True)
        first, second = (executable.build(scheduled, list(map(generate, scheduled.specs))) for _ in range(2))
        table = executable.device_bytes
        assert 300 * 300 * 8 <= table < 2 * 300 * 300 * 8
        del first
        assert executable.device_bytes == table
        del second
        assert executable.device_bytes == 0
        assert native.context.memory.used <= before


def test_a_scan_has_a_template_for_each_doubling_of_its_length(native):
    """The steps past the end would count beyond the table, if they went on from the last state."""
    text = """g (int64 first, float[n,4] x, float[m] table) => (int64 last, float[4,n] y) {
        last, y = Scan<num_scan_inputs=1, scan_input_directions=[1], scan_output_directions=[1],
            scan_output_axes=[1], body = b (int64 i, float[4] row) => (int64 next, float[4] scaled) {
                next = Add(i, one); factor = Gather(table, i); scaled = Mul(row, factor) }>(first, x) }"""
    templates = set()
    with prepare(native, model_of(text, one=np.int64(1))) as executable:
        for length in (0, *range(5, 17)):
            feeds = {"first": np.array(0), "x": noise(length, 4), "table": noise(length or 1)}
            found = run(executable, feeds)
            assert found["last"] == length
            np.testing.assert_array_equal(found["y"], feeds["x"].T * feeds["table"][::-1])
            templates.add(executable.plan(list(feeds.values())).compiled)
    assert len(templates) == 3


def test_old_templates_are_dropped_with_their_plans(native):
    """Each set of empty axes is a template, and has no kernel to compile."""
    model = model_of("g (int64[7] s) => (float[] y) { y = ConstantOfShape(s) }")
    shapes, templates = list(itertools.product((0, 2), repeat=7))[: MAX_TEMPLATES + 10], weakref.WeakSet()
    with prepare(native, model) as executable:
        for shape in (*shapes, shapes[1]):
            assert run(executable, {"s": np.array(shape)})["y"].shape == shape
            templates.add(executable.plan([np.array(shape)]).compiled)
        assert len(templates) == MAX_TEMPLATES
