"""Which row and which features a device gets, from its facts alone."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clinfer_server.backends.opencl.device.facts import DeviceFacts
from clinfer_server.backends.opencl.targets.choice import GPUS, targets_for, with_passing_features
from clinfer_server.backends.opencl.targets.gpu.features import FLOAT16, features_of
from clinfer_server.backends.opencl.targets.named_devices import NAMED_DEVICES, named_target, named_target_on

NAMES = st.sampled_from(list(NAMED_DEVICES))
ROCM = "Advanced Micro Devices, Inc."


@pytest.mark.parametrize(
    ("vendor", "name", "row"),
    [
        ("ARM", "Mali-T860", "bifrost"),
        ("ARM", "Mali-G31", "bifrost"),
        ("ARM", "Mali-G71 r0p0", "bifrost"),
        ("ARM", "Mali-G310 r0p0", "valhall"),
        ("ARM", "Mali-G710 r0p0", "valhall"),
        ("ARM", "Mali-LODX r0p0", "valhall"),
        ("ARM", "Mali-G720-Immortalis r0p0", "valhall"),
        ("Arm", "Mali-G57 (Panfrost)", "valhall"),
        ("QUALCOMM", "QUALCOMM Adreno(TM)", "adreno"),
        ("Qualcomm", "FD618", "adreno"),
        ("Broadcom", "V3D 4.2.14.0", "videocore"),
        ("Intel(R) Corporation", "Intel(R) UHD Graphics 630", "xe"),
        ("Intel", "Mesa Intel(R) Iris(R) Xe Graphics (RPL-P)", "xe"),
        ("Intel", "Mesa Intel(R) Arc(tm) A380 Graphics (DG2)", "arc"),
        ("Intel(R) Corporation", "Intel(R) Data Center GPU Max 1100", "arc"),
        (ROCM, "gfx1201", "rdna"),
        (ROCM, "gfx942:sramecc+:xnack-", "cdna"),
        ("AMD", "AMD Radeon Graphics (radeonsi, raphael_mendocino, LLVM 19.1.1)", "rdna"),
        ("AMD", "AMD Radeon 780M (radeonsi, gfx1103_r1, ACO)", "rdna"),
        ("AMD", "AMD Radeon RX 580 Series (radeonsi, polaris10, ACO)", "cdna"),
    ],
)
def test_a_gpu_gets_its_familys_row_and_then_the_portable_one(vendor, name, row):
    facts = DeviceFacts(name=name, vendor=vendor, compute_units=1, max_group_size=64, local_memory=0)
    assert [target.row for target in targets_for(facts)] == [row, "portable"]
    assert [target.row for target in targets_for(facts, portable=True)] == ["portable"]
    assert [target.row for target in targets_for(replace(facts, vendor="Other", name="GPU"))] == ["portable"]


def test_every_row_has_a_named_device():
    assert {named_target(name).row for name in NAMED_DEVICES} == GPUS.keys() - {"portable"}


@pytest.mark.parametrize("name", ["amd-rdna2", "amd-rdna3"])
def test_amds_two_drivers_count_compute_units_alike(name):
    assert named_target(name).hardware.compute_units == named_target(f"{name}-rocm").hardware.compute_units


def test_only_nvidias_portable_target_tries_half_arithmetic():
    features = [target.hardware.features for target in targets_for(NAMED_DEVICES["h200"])]
    assert [FLOAT16 in each for each in features] == [False, False, True]


@given(NAMES, NAMES)
def test_a_target_on_another_driver_asks_only_for_what_that_has(name, present):
    facts = NAMED_DEVICES[present]
    target, lacking = named_target_on(name, facts)
    hardware, offered = target.hardware, features_of(NAMED_DEVICES[name])
    assert hardware.features == offered & features_of(facts) == offered - lacking
    assert hardware.max_group_size <= facts.max_group_size
    assert hardware.local_memory <= facts.local_memory


@given(st.data())
def test_just_the_features_that_fail_are_dropped(data):
    target = named_target("intel-arc-a770")
    faulty = data.draw(st.sets(st.sampled_from(sorted(target.hardware.features)), min_size=1))
    kept, dropped = with_passing_features(target, lambda each: ", ".join(each.hardware.features & faulty))
    assert kept.hardware.features == target.hardware.features - faulty
    assert dropped == {feature: feature for feature in faulty}


def test_no_feature_is_blamed_for_a_target_that_fails_without_any():
    assert with_passing_features(named_target("intel-arc-a770"), lambda each: "wrong") is None
