"""Corners of ONNX's specification, with values worked out from its text."""

import numpy as np
import pytest

from clinfer import InvalidArgumentError, UnsupportedError
from tests import onnx_text

f16, f32, i8, i32, i64, u8 = np.float16, np.float32, np.int8, np.int32, np.int64, np.uint8
INF, NAN = np.inf, np.nan

_NAMES = {"float32": "float", "float64": "double"}


@pytest.fixture
def run(opencl):
    """Keywords are the inputs of the nodes in ONNX's text form, whose result is `y`."""

    def run(nodes, opset=22, **inputs):
        declared = ", ".join(
            f"{_NAMES.get(x.dtype.name, x.dtype.name)}{list(x.shape) or ''} {name}"
            for name, x in inputs.items()
        )
        model = onnx_text.parse(f"g ({declared}) => (y) {{ {nodes} }}", opset)
        return opencl.load_network(model.SerializeToString(), name="corner").run(inputs)["y"]

    return run


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_nan_passes_no_threshold(run):
    x = f32([NAN, -3, 1, 3])
    same(run("y = ThresholdedRelu(x)", x=x), f32([0, 0, 0, 3]))
    same(run("y = Shrink<lambd=1.0, bias=0.5>(x)", x=x), f32([0, -2.5, 0, 2.5]))


def test_a_recurrent_threshold_lets_its_own_value_through(run):
    layer = 'all, y = RNN<hidden_size=1, activations=["ThresholdedRelu"], activation_alpha=[2.0]>(x, w, w)'
    same(run(layer, x=f32([[[1], [2], [3]]]), w=f32([[[1]]])), f32([[[0], [2], [3]]]))


def test_a_remainder_of_zero_has_the_sign_of_the_divisor(run):
    y = run("y = Mod(a, b)", 28, a=f32([0, -0.0, 4, -4, -1]), b=f32([-2, 2, -2, 2, INF]))
    same(y, f32([0, 0, 0, 0, INF]))
    assert np.signbit(y).tolist() == [True, False, True, False, False]


def test_an_integer_to_a_real_power(run):
    y = run("y = Pow(a, b)", a=i64([3, -3, 49, 2, 4_000_000 - 1]), b=f32([39, 3, 0.5, -1, 0.5]))
    same(y, i64([3**39, -27, 7, 0, 1999]))


@pytest.mark.parametrize("dtype", [i32, i64, np.float64])
def test_a_large_odd_exponent_keeps_the_sign(run, dtype):
    odd = 2**24 + 1
    y = run("y = Pow(a, b)", a=f32([-1, -1, -2, -0.0, 1, -2]), b=dtype([odd, odd + 1, odd, -odd, odd, -3]))
    same(y, f32([-1, 1, -INF, -INF, 1, -0.125]))


def test_the_mean_of_integers_whose_sum_overflows(run):
    same(run("y = ReduceMean(x)", x=i32([2**31 - 1, 2**31 - 3])), i32([2**31 - 2]))


def test_interpolated_integers_stay_in_range(run):
    y = run('y = Resize<mode="linear">(x, , , size)', x=i32([2**31 - 1] * 2), size=i64([4]))
    same(y, i32([2**31 - 1] * 4))


@pytest.mark.parametrize(("dtype", "step"), [(i32, 2**28 + 1), (i64, 2**40 + 1)])
def test_wide_integers_are_interpolated_to_the_last_digit(run, dtype, step):
    nodes = 'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , size)'
    same(run(nodes, x=dtype([0, 3 * step]), size=i64([4])), dtype([0, 1, 2, 3]) * step)


def test_a_sample_at_infinity_is_on_the_border(run):
    grid = f32([[[[INF, -1], [-INF, INF]]]])
    y = run('y = GridSample<padding_mode="border">(x, grid)', x=f32([[[[1, 2], [3, 4]]]]), grid=grid)
    same(y, f32([[[[2, 3]]]]))


@pytest.mark.parametrize("op", ["LayerNormalization<axis=1,", "GroupNormalization<num_groups=1,"])
def test_statistics_may_be_asked_for_in_float64(run, op):
    nodes = f"y = {op} epsilon=0.0, stash_type=11>(x, ones, zeros)"
    same(run(nodes, x=f32([[2**23, 2**23 + 1]]), ones=f32([1, 1]), zeros=f32([0, 0])), f32([[-1, 1]]))


@pytest.mark.parametrize(("opset", "last"), [(9, 0), (11, 1)])
def test_one_hot_counts_from_the_end_since_opset_11(run, opset, last):
    y = run("y = OneHot(x, depth, values)", opset, x=i64([0, -1]), depth=np.array(2), values=f32([0, 1]))
    same(y, f32([[1, 0], [0, last]]))


def test_float16_is_normalised_by_statistics_that_it_cannot_hold(run):
    statistics = {"one": f32([1]), "zero": f32([0]), "variance": f32([1e6])}
    y = run("y = BatchNormalization(x, one, zero, zero, variance)", x=f16([[2000]]), **statistics)
    same(y, f16([[2]]))


def test_an_einsum_of_float16_is_rounded_once(run):
    y = run(
        'y = Einsum<equation="ij,jk,kl->il">(a, a, b)', a=np.full((4, 4), 256, f16), b=f16([[2**-10]] * 4)
    )
    same(y, f16([[1024]] * 4))


def test_the_place_of_a_peak_that_float16_rounds(run):
    nodes = "x = DequantizeLinear(q, third); peaks, y = MaxPool<kernel_shape=[2], strides=[2]>(x)"
    same(run(nodes, q=u8([[[1, 7, 11, 4]]]), third=f16([1 / 3])), i64([[[1, 2]]]))


@pytest.mark.parametrize(("dtype", "large"), [(i8, 100), (f16, 60_000)])
def test_a_scattered_mean_whose_sum_overflows(run, dtype, large):
    nodes = 'y = ScatterElements<reduction="mean">(x, at, x)'
    same(run(nodes, 29, x=dtype([large, large]), at=i64([0, 0])), dtype([large, large]))


def test_booleans_add_up_to_true(run):
    x = np.ones(2, bool)
    y = run('y = ScatterElements<reduction="add">(x, at, x)', x=x, at=i64([0, 0]))
    same(y.view(u8), u8([1, 1]))
    y = run("y = Col2Im(x, image, block)", x=np.ones((1, 2, 2), bool), image=i64([1, 3]), block=i64([1, 2]))
    same(y.view(u8), u8([[[[1, 1, 1]]]]))


def test_empty_tensors_keep_their_other_sizes(run):
    assert run("y = Reshape(x, shape)", x=np.zeros((0, 3, 4), f32), shape=i64([0, -1])).shape == (0, 12)
    assert run("y = Hardmax(x)", x=np.zeros((2, 0), f32)).shape == (2, 0)


def test_integers_are_scaled_by_whole_factors(run):
    same(run("y = Gemm<alpha=2.0, beta=3.0>(x, x, x)", x=i32([[5]])), i32([[65]]))


@pytest.mark.parametrize(
    ("nodes", "inputs"),
    [
        ("y = Gemm<alpha=0.5>(x, x)", {"x": i32([[4]])}),
        ("y = Shrink<bias=1.5>(x)", {"x": i32([4])}),
        ('y = Resize<mode="linear">(x, , , size)', {"x": np.ones(2, bool), "size": i64([4])}),
        (
            "y = QLinearMatMul(a, scales, zeros, b, one, zero, one, zero)",
            {"a": np.ones((2, 2, 2), u8), "scales": f32([1, 2]), "zeros": u8([0, 0]), "b": u8([1, 1])}
            | {"one": f32([1]), "zero": u8([0])},
        ),
    ],
)
def test_forms_with_no_kernel_are_refused(run, nodes, inputs):
    with pytest.raises(UnsupportedError, match="kernel"):
        run(nodes, **inputs)


@pytest.mark.parametrize(
    ("nodes", "attribute"),
    [
        ('y = Gelu<approximate="sigmoid">(x)', "approximate"),
        ('n = Cast<to=2>(x); y = BitShift<direction="left">(n, n)', "direction"),
        ('y = MaxPool<kernel_shape=[1, 1], auto_pad="SAME">(x)', "auto_pad"),
        ("y = Mod<fmod=2>(x, x)", "fmod"),
        ("both = Concat<axis=0>(image, image); y = Unsqueeze(x, both)", "twice"),
        ('y = ConvTranspose<auto_pad="SAME">(x, x)', "auto_pad"),
        ("y = Conv<kernel_shape=[1, 1]>(x, x)", "kernel_shape"),
        ("y = ConvTranspose<kernel_shape=[1, 1]>(x, x)", "kernel_shape"),
        ('y = RoiAlign<sampling_ratio=1, coordinate_transformation_mode="x">(x, box, image)', "_mode"),
    ],
)
def test_an_attribute_that_onnx_forbids_is_an_error(run, nodes, attribute):
    with pytest.raises(InvalidArgumentError, match=attribute):
        run(nodes, x=np.ones((1, 1, 2, 2), f32), box=f32([[0, 0, 1, 1]]), image=i64([0]))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resizing_to_an_open_size_that_is_unchanged_mixes_no_rows(opencl, mode):
    text = f"""g (float[n, 4] x, float[m, 8] like) => (y) {{
        sizes = Shape(like)
        y = Resize<mode="{mode}">(x, , , sizes) }}"""
    network = opencl.load_network(onnx_text.parse(text, 22).SerializeToString(), name="corner")
    for rows in (3, 7, 41):
        x = np.repeat(f32([np.arange(rows)]).T, 4, axis=1)
        x[1] = NAN
        y = network.run({"x": x, "like": np.zeros((rows, 8), f32)})["y"]
        np.testing.assert_allclose(y, np.repeat(x, 2, axis=1), rtol=1e-5)


@pytest.mark.parametrize("fusion", [True, False])
def test_a_product_is_rounded_before_a_sum_that_decides_an_integer(opencl, fusion):
    """0.65f * 100 rounds up to 65, so a fused multiply-add would give just under 64."""
    text = """g (float[n] x, float[100] z) => (cast, floor, equal, negated, reversed, of_size)
        <float k = {100}, float one = {1}, float whole = {64}, float share = {0.65},
         int64[1] back = {-1}, int64[1] end = {-999}, int64[1] axis = {0}> {
        p1 = Mul(x, k); s1 = Sub(p1, one); cast = Cast<to=7>(s1)
        floor = Floor(s1); equal = Equal(s1, whole)
        p2 = Neg(p1); s2 = Add(one, p2); negated = Ceil(s2)
        p3 = Mul(z, k); s3 = Sub(p3, one); r3 = Slice(s3, back, end, axis, back); reversed = Floor(r3)
        size = Size(x); real = Cast<to=1>(size); p4 = Mul(real, share); s4 = Sub(p4, one)
        of_size = Cast<to=7>(s4) }"""
    network = opencl.load_network(onnx_text.parse(text, 22).SerializeToString(), name="corner", fusion=fusion)
    x = np.full(100, 0.65, f32)
    found = {name: np.unique(y).tolist() for name, y in network.run({"x": x, "z": x}).items()}
    sixty_fours = {name: [64] for name in ("cast", "floor", "reversed", "of_size")}
    assert found == {**sixty_fours, "equal": [True], "negated": [-64]}
