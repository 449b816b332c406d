"""Sizes and branches that come from a request's values: right for each, with no compile for each."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer_server import Runtime
from clinfer_server.backends.protocol import HostTensor, NodeRefusedError
from tests.onnx_text import parse
from tests.opencl.harness import assert_close, noise, prepare, reference, run
from tests.servers import wait_until

MOST, LEAST = np.iinfo(np.int64).max, np.iinfo(np.int64).min
IMAGE = noise(2, 3, 9, 11)


def longs(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def model_of(inputs, body, outputs="float y", **constants):
    outputs = outputs.replace("float ", "float[] ").replace("int64 ", "int64[] ")
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", 20, **constants).SerializeToString()


def on_image(inputs, body, outputs="float y", **constants):
    return model_of(f"float[2,3,9,11] x, {inputs}", body, outputs, **constants)


def pads(r, low):
    before, after = r.integers(low, 4, (2, 2))
    return {"p": longs(0, 0, *before, 0, 0, *after)}


def factors(r):
    shape = r.permutation([[2, 27, 11], [6, 9, 11], [1, 18, 33], [2, 3, 99]][r.integers(4)])
    shape[r.integers(3)] = -1
    return {"s": longs(0, -1, 11) if r.random() < 0.2 else shape}


def resizing(mode, given="s", **attributes):
    text = ", ".join(f"{name} = {value}" for name, value in {"mode": f'"{mode}"', **attributes}.items())
    if given == "s":
        return on_image("float[4] s", f'y = Resize<{text}>(x, "", s)'), lambda r: {
            "s": floats(1, 1, *r.choice([0.31, 0.5, 0.77, 1.0, 1.37, 2, 2.63], 2) + (r.random() < 0.5) / 97)
        }
    return on_image("int64[4] s", f'y = Resize<{text}>(x, "", "", s)'), lambda r: {
        "s": longs(2, 3, *r.integers(2, 24, 2))
    }


CASES = {
    "slice": (
        on_image("int64[2] a, int64[2] b", "y = Slice(x, a, b, axes)", axes=longs(2, 3)),
        lambda r: {
            "a": r.choice([LEAST, -20, -9, -7, 0, 1, 3], 2),
            "b": r.choice([-2, -1, 5, 8, 40, MOST], 2),
        },
    ),
    "slice with steps": (
        on_image("int64[1] a, int64[1] b, int64[1] s", "y = Slice(x, a, b, axes, s)", axes=longs(3)),
        lambda r: dict(
            zip("abs", longs([r.integers(4)], [MOST], [r.integers(1, 5)]), strict=True)
            if r.random() < 0.5
            else zip("abs", longs([-r.integers(1, 4)], [LEAST], [-r.integers(1, 5)]), strict=True)
        ),
    ),
    "crop from a float box into a convolution": (
        on_image(
            "float[2] box",
            "m = Mul(box, side); a = Cast<to=7>(m); b = Add(a, size);"
            " c = Slice(x, a, b, axes); y = Conv(c, w)",
            side=floats(5, 7),
            size=longs(4, 5),
            axes=longs(2, 3),
            w=noise(4, 3, 3, 3),
        ),
        lambda r: {"box": r.random(2, np.float32)},
    ),
    "pad": (on_image("int64[8] p", "y = Pad(x, p)"), lambda r: pads(r, -3)),
    "reflect": (on_image("int64[8] p", 'y = Pad<mode="reflect">(x, p)'), lambda r: pads(r, 0)),
    "edge": (on_image("int64[8] p", 'y = Pad<mode="edge">(x, p)'), lambda r: pads(r, -2)),
    "reshape": (on_image("int64[3] s", "r = Reshape(x, s); y = Transpose(r)"), factors),
    "expand and tile": (
        model_of("float[3,1] x, int64[3] s, int64[3] n", "e = Expand(x, s); y = Tile(e, n)"),
        lambda r: {
            "x": noise(3, 1),
            "s": longs(r.integers(1, 5), 3, r.integers(1, 9)),
            "n": r.integers(1, 4, 3),
        },
    ),
    "split": (
        on_image("int64[2] s", "y, z = Split<axis=3>(x, s)", "float y, float z"),
        lambda r: {"s": longs(first := r.integers(1, 11), 11 - first)},
    ),
    "range": (
        model_of("float a, float b, float d", "y = Range(a, b, d)"),
        lambda r: dict(
            zip(
                "abd",
                map(np.asarray, floats(r.random(), 9, r.random() + 0.1) * r.choice(floats(-1, 1))),
                strict=True,
            )
        ),
    ),
    "constant of shape": (
        model_of("int64[2] s", "y = ConstantOfShape<value=float[1] {3}>(s)"),
        lambda r: {"s": r.integers(1, 30, 2)},
    ),
    "top k": (
        on_image("int64[1] k", "y, z = TopK(x, k)", "float y, int64 z"),
        lambda r: {"k": r.integers(1, 12, 1)},
    ),
    "one hot": (
        model_of("int64[5] i, float d", "y = OneHot(i, d, v)", v=floats(0, 1)),
        lambda r: {"i": r.integers(0, 9, 5), "d": np.array(r.integers(1, 12), np.float32)},
    ),
    "centre crop": (
        on_image("int64[2] s", "y = CenterCropPad<axes=[2,3]>(x, s)"),
        lambda r: {"s": r.integers(1, 20, 2)},
    ),
    "pad into a convolution": (
        model_of("float[1,32,20,20] x, int64[8] p", "q = Pad(x, p); y = Conv(q, w)", w=noise(32, 32, 3, 3)),
        lambda r: {"x": noise(1, 32, 20, 20)} | pads(r, 0),
    ),
    "affine grids": (
        model_of(
            "float[1,2,3] t, int64[4] s, float[2,3,4] u, int64[5] v",
            "y = AffineGrid(t, s); z = AffineGrid<align_corners=1>(u, v)",
            "float y, float z",
        ),
        lambda r: {
            "t": noise(1, 2, 3),
            "s": longs(1, 3, *r.integers(1, 9, 2)),
            "u": noise(2, 3, 4),
            "v": longs(2, 3, *r.integers(2, 6, 3)),
        },
    ),
    "nearest by scales": resizing("nearest"),
    "linear by scales": resizing("linear"),
    "cubic by sizes": resizing("cubic", "sizes"),
    "antialiased by sizes": resizing("linear", "sizes", antialias=1),
    "crop and resize": (
        on_image(
            "float[8] roi",
            'y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, roi, "", s)',
            s=longs(2, 3, 4, 5),
        ),
        lambda r: {"roi": floats(0, 0, *r.random(2) - 0.3, 1, 1, *r.random(2) + 0.5)},
    ),
    "length from a scan, a top-k and a look-up": (
        on_image(
            "float[6] v",
            "c = CumSum(v, zero); t, i = TopK(c, one); g = Gather(table, i); m = ReduceMax(v);"
            " n = Cast<to=7>(m); a = Abs(n); b = Add(g, a); y = Slice(x, start, b, axes)",
            zero=np.int64(0),
            one=longs(1),
            table=longs(3, 1, 4, 7, 5, 9),
            start=longs(0),
            axes=longs(3),
        ),
        lambda r: {"v": r.standard_normal(6, np.float32)},
    ),
    "short transform": (
        model_of("float[2,30,2] x, int64 n", "y = DFT<inverse=1>(x, n)"),
        lambda r: {"x": noise(2, 30, 2), "n": np.array(r.integers(1, 70))},
    ),
    "frames": (
        model_of("float[1,90,1] x, int64 step, int64 n", 'y = STFT(x, step, "", n)'),
        lambda r: {
            "x": noise(1, 90, 1),
            "step": np.array(r.integers(1, 20)),
            "n": np.array(r.integers(2, 40)),
        },
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_few_templates_serve_all_values(backend, name):
    model, draw = CASES[name]
    expected, random, templates = reference(model), np.random.default_rng(1), set()
    with prepare(backend, model) as executable:
        for _ in range(40):
            feeds = {"x": IMAGE} | draw(random)
            assert_close(run(executable, feeds), expected(feeds))
            templates.add(executable.plan([feeds[each] for each in executable.graph.inputs]).compiled)
    assert len(templates) <= 2


def test_empty_and_bad_values(native):
    model = on_image("int64[1] b, int64[1] s", "y = Slice(x, a, b, axes, s)", a=longs(2), axes=longs(3))
    with prepare(native, model) as executable:
        for end, step in ((9, 2), (1, 1), (9, MOST), (5, -1), (LEAST, LEAST)):
            (y,) = run(executable, {"x": IMAGE, "b": longs(end), "s": longs(step)}).values()
            np.testing.assert_array_equal(y, IMAGE[..., 2:end:step], strict=True)
        with pytest.raises(InvalidArgumentError, match="a step is 0"):
            run(executable, {"x": IMAGE, "b": longs(9), "s": longs(0)})


def test_a_known_template_rejects_bad_sizes(native):
    with prepare(native, model_of("int64[2] s", "c = ConstantOfShape(s); y = ReduceSum(c)")) as executable:
        run(executable, {"s": longs(3, 4)})
        with pytest.raises(InvalidArgumentError, match="is not a shape"):
            run(executable, {"s": longs(-3, 4)})
    with prepare(native, CASES["linear by scales"][0]) as executable:
        run(executable, {"x": IMAGE, "s": floats(1, 1, 2, 2)})
        for scale in (0, -1, np.nan, np.inf):
            with pytest.raises(InvalidArgumentError, match="a scale must be above 0"):
                run(executable, {"x": IMAGE, "s": floats(1, 1, 2, scale)})
        with pytest.raises(ResourceExhaustedError, match="elements"):
            run(executable, {"x": IMAGE, "s": floats(1, 1, 2, 2**32 / 11 + 64)})


def test_a_long_sum_that_was_planned_for_one_column_takes_more(backend):
    with prepare(backend, model_of("float[n,m] x", "y = ReduceSum(x)")) as executable:
        for columns in (1, 3):
            (y,) = run(executable, {"x": np.ones((20_000, columns), np.float32)}).values()
            assert y.tolist() == [[20_000 * columns]]


def test_an_axis_that_a_request_leaves_alone_spreads_no_nan(native):
    x = IMAGE.copy()
    x[0, 0, 4, 5] = np.nan
    with prepare(native, CASES["linear by scales"][0]) as executable:
        run(executable, {"x": x, "s": floats(1, 1, 2, 2)})
        np.testing.assert_array_equal(run(executable, {"x": x, "s": floats(1, 1, 1, 1)})["y"], x)


GATE = model_of(
    "float[n] x",
    "m = ReduceMean<keepdims=0>(x); c = Greater(m, zero);"
    " y = If(c) <then_branch = a () => (float[n] p) { p = Relu(x) },"
    " else_branch = b () => (float[n] q) { q = Neg(x) }>",
    "float y, bool c",
    zero=np.float32(0),
)


def test_a_branch_has_one_plan_whatever_its_condition_was_computed_from(native):
    expected, plans = reference(GATE), set()
    with prepare(native, GATE) as executable:
        for seed in range(300):
            feeds = {"x": noise(64, seed=seed)}
            found, wanted = run(executable, feeds), expected(feeds)
            assert found["c"] == wanted["c"]
            np.testing.assert_array_equal(found["y"], wanted["y"])
            plans.add(executable.plan([feeds["x"]]))
        assert len(plans) == 2
        assert {executable.plan([noise(n)]).compiled for n in range(1, 40)} == {p.compiled for p in plans}
        for seed in range(2):
            with pytest.raises(NodeRefusedError, match="more than 256 elements"):
                executable.plan([noise(257, seed=seed)])


def test_kernels_see_the_condition_that_chose_the_branch(native):
    """The order of a sum decides the sign of these, and a client may rewrite its memory after the choice."""
    with prepare(native, GATE) as executable:
        plan = executable.plan([floats(1, 2, 3)])
        y, c = plan.run([HostTensor(floats(-1, -2, 1))], [None, None]).outputs
        assert (y.tolist(), c) == ([0, 0, 1], True)
        for seed in range(50):
            x = noise(64, seed=seed)
            x -= x.mean()
            found = run(executable, {"x": x})
            np.testing.assert_array_equal(found["y"], np.maximum(x, 0) if found["c"] else -x)


def test_values_that_change_after_planning_move_no_access(native):
    with prepare(native, CASES["slice"][0]) as executable:
        plan = executable.plan([IMAGE, longs(1, 2), longs(5, 6)])
        (y,) = plan.run(
            list(map(HostTensor, [IMAGE, longs(1 << 28, -(1 << 28)), longs(MOST, MOST)])), [None]
        ).outputs
    np.testing.assert_array_equal(y, IMAGE[..., 1:5, 2:6])


def test_axes_are_matched_by_their_derived_value(native):
    model = on_image("float[1] v", "a = Cast<to=7>(v); y = ReduceSum(x, a)")
    with prepare(native, model) as executable:
        assert len({executable.plan([IMAGE, floats(2 + n / 50)]) for n in range(50)}) == 1
        assert_close(run(executable, {"x": IMAGE, "v": floats(1.5)}), {"y": IMAGE.sum(1, keepdims=True)})


def test_a_compile_holds_up_no_request_that_has_kernels(native):
    compiling, released = threading.Event(), threading.Event()

    def progress(done, total):
        compiling.set()
        assert released.wait(60)

    with prepare(native, GATE) as executable, ThreadPoolExecutor() as pool:
        run(executable, {"x": floats(1, 2)})
        other_branch = pool.submit(executable.plan, [floats(-1, -2)], progress=progress)
        assert compiling.wait(60)
        for x in (floats(1, 2), floats(3, 4), floats(5, 6, 7)):
            np.testing.assert_array_equal(run(executable, {"x": x})["y"], x)
        released.set()
        other_branch.result()


@pytest.mark.parametrize(("values", "compiles"), [([3], 1), ([3, 4, 5], 0)])
def test_only_values_that_never_vary_get_kernels_of_their_own(values, compiles):
    model = on_image("int64[1] a", "y = Slice(x, a, b, axes)", b=longs(MOST), axes=longs(3))
    with Runtime(backends=["opencl"]) as runtime:
        net = runtime.load_network(model)

        def programs_after(starts):
            for start in starts:
                np.testing.assert_array_equal(
                    net.run({"x": IMAGE, "a": longs(start)})["y"], IMAGE[..., start:]
                )
            wait_until(lambda: not runtime.statistics().specialising, 60)
            return runtime.statistics().cache_hits + runtime.statistics().cache_misses

        at_load = programs_after([])
        assert programs_after(values) == at_load
        steady = programs_after(values * 40)
        assert (steady > at_load) == compiles
        assert programs_after([*values, *np.repeat(range(-10, 10), 40)]) == steady
