"""Timing a GPU at its first load, and choosing its tile family. No test depends on what the times are."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clinfer.errors import DeviceError
from clinfer_server.backends.opencl.device.device_context import DeviceCaches
from clinfer_server.backends.opencl.device.disk_cache import DiskCache
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.execution.isolation import Verdict
from clinfer_server.backends.opencl.targets.gpu.tile_families import ANY_DEVICE
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerLayer, KnownAnswerTest, noise
from clinfer_server.backends.opencl.targets.named_devices import named_target
from clinfer_server.backends.opencl.tuning import calibration, family_search, microbenchmarks
from clinfer_server.backends.opencl.tuning.calibration import Calibration, Calibrator, needs_calibration
from clinfer_server.backends.opencl.tuning.families import quickest
from clinfer_server.backends.protocol import CompileOptions
from clinfer_server.backends.worker.compile_pool import CompilePool
from tests.opencl.execution.faulty_targets import WrongFamilies

RATES = {"flops": 8e9, "memory_bytes": 4e9, "kernel_seconds": 1e-4, "launch_seconds": 1e-3}
ROUNDS = st.lists(st.floats(1e-6, 1), min_size=5, max_size=15).map(np.array)


@given(ROUNDS, st.floats(0.92, 3), st.floats(0.01, 1), st.randoms())
def test_a_near_tie_keeps_the_default_whatever_a_few_rounds_say(default, ratio, luck, random):
    other = default * ratio
    other[random.sample(range(len(other)), len(other) // 2)] *= luck
    assert quickest({"default": default, "other": other}) == "default"


@given(ROUNDS, st.floats(0.1, 0.85), st.floats(1, 100))
def test_a_clear_winner_survives_one_disturbed_round(default, ratio, disturbance):
    best = default * ratio
    best[0] *= disturbance
    assert quickest({"default": default, "slow": default * 2, "best": best}) == "best"


@given(st.integers(1, 10_000), st.floats(1e-9, 0.02), st.floats(0, 0.02))
def test_no_run_is_long_however_slow_the_device(most, row_seconds, launch_seconds):
    tried = []

    def seconds_for(rows):
        tried.append(rows)
        return launch_seconds + rows * row_seconds

    rows = microbenchmarks.growing_rows(most, seconds_for)
    assert max([rows, *tried]) == rows <= most
    assert seconds_for(rows) <= 0.1
    assert rows == most or seconds_for(rows) >= 0.015


def with_families(target, *names):
    families = tuple(replace(ANY_DEVICE, name=name) for name in names)
    return WrongFamilies(**vars(target) | {"tile_families": families})


def test_a_family_with_wrong_answers_does_not_count(portable, monkeypatch):
    reported = {}
    monkeypatch.setattr(microbenchmarks, "report", reported.update)
    monkeypatch.setattr(microbenchmarks, "_MATMULS", [(4, 16, 16)])
    target = with_families(portable.target, "once wrong", "wrong", "right")
    microbenchmarks.measure(target, {"once wrong": "at an earlier start"}, portable.context)
    assert (reported["family"], list(reported["matmul_flops"])) == ("right", ["right"])
    assert list(reported["wrong_answers"]) == ["once wrong", "wrong"]
    assert "wrong result" in reported["wrong_answers"]["wrong"]
    assert all(0 < reported[rate] < np.inf for rate in RATES)


@pytest.mark.parametrize(
    ("family", "later", "standing"), [("", {}, "why"), ("", {"family": "right"}, None), ("right", {}, None)]
)
def test_a_wrong_answer_stands_until_a_family_proves_right(portable, monkeypatch, family, later, standing):
    monkeypatch.setattr(calibration, "run_isolated", lambda *_: (Verdict("timed out"), later))
    earlier = Calibration("timed out", "", family, wrong_answers={"wrong": "why"})
    found = calibration.calibrate(portable.context, portable.target, earlier)
    assert (found.wrong_answer, found.is_complete) == (standing, False)


def test_tune_keeps_the_family_that_wins_for_that_network(portable, monkeypatch, tmp_path):
    monkeypatch.setattr(portable.context, "tunings", DiskCache(tmp_path, ""))
    monkeypatch.setattr(family_search, "quickest", lambda seconds: list(seconds)[-1])
    monkeypatch.setattr(portable, "target", with_families(portable.target, "first", "second", "wrong"))
    tuned, other = (
        KnownAnswerTest("", portable.target, noise(4, 16), [KnownAnswerLayer("MatMul", (noise(16, n),))], 0)
        for n in (16, 32)
    )
    network = OpenCLExecutable(portable.context, tuned.graph, portable.target, CompilePool(()))
    with closing(network), family_search.quickest_family(network, [tuned.x], np.inf) as (winner, results):
        assert winner.target.tile_family == "second"
    assert [(each.is_chosen, each.fault) for each in results] == [
        (False, None),
        (True, None),
        (False, "its results differ"),
    ]
    families = [portable.prepare(test.graph, CompileOptions()).target.tile_family for test in (tuned, other)]
    assert families == ["second", ""]


@pytest.fixture
def starts(native, monkeypatch, tmp_path):
    """`starts(outcome)` gives the target after a start on an unfitted GPU. It counts the measurements."""

    def start(outcome, precision="fp32", **found):
        def calibrate(caches, target, earlier):
            start.measurements += 1
            return Calibration(outcome, "why", "other", RATES, **found)

        monkeypatch.setattr(calibration, "calibrate", calibrate)
        target = replace(named_target("mali-g610"), options=CompileOptions(precision))
        calibrator = Calibrator(DeviceCaches(native.device, tmp_path))
        calibrator.calibrated(target)
        return calibrator.calibrated(target)

    monkeypatch.setattr(calibration, "needs_calibration", lambda device: True)
    start.measurements = 0
    return start


def test_what_was_measured_sets_the_family_the_rates_and_how_launches_are_split(starts):
    target = starts("passed", "fp16")
    assert (target.tile_family, target.rates.flops, target.rates.element_bytes) == ("other", 8e9, 2)
    assert target.hardware.job_timeout.unit_rate * target.hardware.compute_units == 1e9
    starts("passed", "fp32")
    assert starts.measurements == 2


def test_rates_from_a_busy_gpu_lower_its_pace_only_so_far():
    target = named_target("mali-g610")
    paced = Calibration("passed", "", rates=RATES | {"flops": 1}).applied_to(target)
    assert paced.hardware.job_timeout.unit_rate == target.hardware.job_timeout.unit_rate / 8


@pytest.mark.parametrize(
    ("outcome", "count"), [("passed", 1), ("aborted", 3), ("timed out", 3), ("no room", 4), ("killed", 4)]
)
def test_only_what_was_cut_short_is_measured_again(starts, outcome, count):
    assert [starts(outcome).tile_family for _ in range(4)] == ["other"] * 4
    assert starts.measurements == count


@pytest.mark.parametrize(("cause", "is_back"), [("faults", True), ("wrong_answers", False)])
def test_a_family_is_left_out_for_good_only_for_a_wrong_answer(starts, cause, is_back):
    first, *_ = named_target("mali-g610").tile_families
    assert first not in starts("passed", **{cause: {first.name: "why"}}).tile_families
    assert (first in starts("passed").tile_families) == is_back


def test_a_gpu_whose_matmuls_are_all_wrong_loads_nothing(starts):
    with pytest.raises(DeviceError, match="cannot be trusted in fp32: why"):
        starts("failed")


def test_it_has_a_switch(starts, monkeypatch):
    monkeypatch.setenv("CLINFER_DISABLE", "calibration")
    assert starts("passed").tile_family == ""
    assert starts.measurements == 0


def test_cpus_and_emulators_are_not_timed(native):
    assert not needs_calibration(replace(native.device, kind="cpu"))
    assert not needs_calibration(replace(native.device, kind="gpu", name="Oclgrind Simulator"))
