"""Operators whose results have a size that depends on the data, against ONNX Runtime."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clinfer.errors import InvalidArgumentError
from tests.onnx_text import parse
from tests.opencl.harness import assert_close, prepare, reference, run, with_target

SUPPRESSION = """g (float[i, n, 4] boxes, float[i, c, n] scores,
    int64[1] most, float[1] overlap, float[1] least) => (int64[?, 3] corners, int64[?, 3] centres) {
    corners = NonMaxSuppression(boxes, scores, most, overlap, least)
    unordered = IsNaN(scores); half = Constant<value = float {0.5}>()
    ordered = Where(unordered, half, scores)
    centres = NonMaxSuppression<center_point_box = 1>(boxes, ordered, most, overlap)
}"""


def crowd(seed, images, classes, count):
    """Small whole coordinates give flipped and empty boxes, equal scores, and ratios on the threshold."""
    rng = np.random.default_rng(seed)
    first = rng.integers(0, 3 + count // 12, (images, count, 2))
    boxes = np.concatenate([first, first + rng.integers(-4, 5, first.shape)], -1) * rng.choice([1, 0.1])
    scores = rng.integers(-4, 12, (images, classes, count)) / 8
    for array in (boxes, scores):
        odd = rng.random(array.shape) < 0.02
        array[odd] = rng.choice([np.nan, np.inf, -np.inf, -0.0], odd.sum())
    return {"boxes": np.float32(boxes), "scores": np.float32(scores)}


def limits(most, overlap, least):
    return {"most": np.int64([most]), "overlap": np.float32([overlap]), "least": np.float32([least])}


def test_suppression_keeps_what_onnx_runtime_keeps(backend):
    model = parse(SUPPRESSION).SerializeToString()
    expected = reference(model)
    with prepare(backend, model) as executable:
        run(executable, crowd(0, 2, 3, 100) | limits(10, 0.5, 0))

        @settings(max_examples=40)
        @given(
            st.integers(0, 1000),
            st.tuples(st.integers(1, 2), st.integers(1, 3), st.sampled_from([1, 2, 17, 32, 33, 130, 700])),
            st.sampled_from([2**63 - 1, 1, 7, 40, 0, -1]),
            st.sampled_from([0.5, 0, 0.25, 1 / 3, 1]),
            st.sampled_from([0, -np.inf, 0.5, np.inf, np.nan]),
        )
        def check(seed, sizes, most, overlap, least):
            feeds = crowd(seed, *sizes) | limits(most, overlap, least)
            assert_close(run(executable, feeds), expected(feeds), 0)

        check()
        none = crowd(0, 1, 2, 0) | limits(3, 0.5, 0)
        assert [each.shape for each in run(executable, none).values()] == [(0, 3)] * 2
        with pytest.raises(InvalidArgumentError, match="iou_threshold must be from 0 to 1"):
            run(executable, crowd(0, 1, 1, 9) | limits(3, 1.5, 0))


def test_suppression_without_its_optional_inputs(native):
    model = parse(
        """g (float[1, 50, 4] boxes, float[1, 2, 50] scores) => (int64[?, 3] none, int64[?, 3] apart) {
            none = NonMaxSuppression(boxes, scores); apart = NonMaxSuppression(boxes, scores, most)
        }""",
        most=np.int64([2**40]),
    ).SerializeToString()
    feeds = {name: np.nan_to_num(array) for name, array in crowd(2, 1, 2, 50).items()}
    with prepare(native, model) as executable:
        assert_close(run(executable, feeds), reference(model)(feeds), 0)


@pytest.mark.parametrize("hardware", [{"rounds_division": False}, {"max_group_size": 8}, {"local_memory": 0}])
def test_suppression_on_gpus_of_any_limits(portable, hardware):
    model = parse("""g (float[1, 90, 4] boxes, float[1, 2, 90] scores) => (int64[?, 3] y)
        <int64[1] most = {50}, float[1] overlap = {0.25}>
        { y = NonMaxSuppression(boxes, scores, most, overlap) }""").SerializeToString()
    feeds = crowd(1, 1, 2, 90)
    feeds["scores"] = np.nan_to_num(feeds["scores"])
    with prepare(with_target(portable, **hardware), model) as executable:
        assert_close(run(executable, feeds), reference(model)(feeds), 0)


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_a_simulated_gpu_finds_no_race_in_suppression(tmp_path):
    checks = ["--data-races", "--build-options", "-cl-opt-disable"]
    test = f"{__file__}::{test_suppression_on_gpus_of_any_limits.__name__}[hardware0]"
    command = ["oclgrind", *checks, sys.executable, "-m", "pytest", "-s", "-p", "no:cacheprovider", test]
    done = subprocess.run(
        command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, capture_output=True, text=True
    )
    assert (done.returncode, "Kernel:" in done.stderr) == (0, False), done.stdout + done.stderr


def test_non_zero_compress_and_unique(backend):
    model = parse("""g (float[n, 3] x, bool[m] mask)
        => (int64[2, ?] where, float[?, 3] rows, float[?] flat, float[?] a, int64[?] b, int64[?] c,
            int64[?] d, float[?, 3] e, int64[?] f, int64[?] g, int64[?] h) {
        where = NonZero(x)
        rows = Compress<axis = 0>(x, mask)
        flat = Compress(x, mask)
        a, b, c, d = Unique<sorted = 0>(x)
        e, f, g, h = Unique<axis = 0>(x)
    }""").SerializeToString()
    expected, rng = reference(model), np.random.default_rng(0)
    with prepare(backend, model) as executable:
        for rows, flags, share in [(200, 190, 0.5), (300, 150, 0), (150, 150, 1), (7, 2, 0.5), (1, 1, 1)]:
            x = np.float32(rng.integers(-2, 3, (rows, 3)) * (rng.random((rows, 3)) < share)) + 0
            feeds = {"x": x, "mask": rng.random(flags) < share}
            assert_close(run(executable, feeds), expected(feeds), 0)
