"""The known-answer tests that a target must pass on the device, and each way down when it does not."""

import sys
from contextlib import closing

import pytest
from numpy.testing import assert_array_equal

from clinfer.errors import UnsupportedError
from clinfer_server.backends.opencl import OpenCLBackend
from clinfer_server.backends.opencl.compiler.target import Hardware
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.device.disk_cache import DiskCache
from clinfer_server.backends.opencl.execution import isolation, target_check
from clinfer_server.backends.opencl.execution.target_check import first_passing, kernels_of
from clinfer_server.backends.opencl.targets.base import TargetError
from clinfer_server.backends.opencl.targets.choice import GPUS, name_and_tests, targets_for
from clinfer_server.backends.opencl.targets.nvidia import hopper
from clinfer_server.backends.opencl.targets.nvidia.target import HopperTarget, MmaTarget
from tests.opencl.execution import faulty_targets
from tests.opencl.harness import is_cpu
from tests.serving.models import X, Y, relu

H100 = Hardware(132, 4, max_group_size=1024, local_memory=48 << 10)


@pytest.fixture
def context(portable, tmp_path):
    """To save time, it has the usual cache of programs, and the verdict on the portable target."""
    with closing(DeviceContext(portable.device, portable.context.cache_dir)) as opened:
        opened.verdicts, key = DiskCache(tmp_path, ""), key_of(opened, portable.target)
        opened.verdicts.put(key, portable.context.verdicts.get(key))
        yield opened


@pytest.fixture
def on_cpu(native):
    if not is_cpu(native):
        pytest.skip("the device is not a CPU")


def faulty(kind, target):
    return kind(**vars(target))


def key_of(context, target):
    return target_check._key(context, target, name_and_tests(target)[1])


def is_cached(context, target):
    return context.verdicts.get(key_of(context, target)) is not None


def test_every_target_of_this_device_passes(native, caplog):
    targets = targets_for(native.device)
    assert [first_passing(native.context, [target]) for target in targets] == targets
    assert native.target == targets[0]
    assert all(is_cached(native.context, target) for target in targets)
    assert not caplog.messages


def test_a_cached_verdict_needs_no_worker(native, monkeypatch):
    monkeypatch.setattr(isolation, "PYTHON", [sys.executable, "-c", "raise SystemExit(1)"])
    assert OpenCLBackend().target == native.target


@pytest.mark.usefixtures("hopper")
def test_a_hopper_gpu_gets_hoppers_kernels(tmp_path, caplog):
    assert type(OpenCLBackend(cache_dir=tmp_path).target) is HopperTarget, caplog.text


@pytest.mark.usefixtures("hopper")
def test_stripped_marks_lead_to_mma_sync(native, tmp_path, caplog):
    best, *others = targets_for(native.device)
    with closing(DeviceContext(native.device, tmp_path)) as context:
        chosen = first_passing(context, [faulty(faulty_targets.StrippedMarks, best), *others])
    assert type(chosen) is MmaTarget, caplog.text
    (message,) = caplog.messages
    assert "strips the comments" in message


def test_the_ptx_edit_needs_its_marks():
    source = hopper.large_local_memory("shared", 1024)
    ptx = f".target sm_90\n{hopper.MARK}wgmma.fence;\n".encode()
    assert hopper.edit_ptx(source, ptx) == b".target sm_90a\nwgmma.fence;\n"
    with pytest.raises(TargetError, match="strips the comments"):
        hopper.edit_ptx(source, b".target sm_90\n")
    with pytest.raises(TargetError, match="not PTX"):
        hopper.edit_ptx(source, b"\x7fELF")


@pytest.mark.parametrize("row", ["hopper", "mma"])
def test_nvidias_tests_have_the_instructions_that_they_are_for(row):
    _, tests = name_and_tests(GPUS[row].target_for(H100))
    for test in tests:
        _, matmul, _ = kernels_of(test)[1]
        assert [text for text in test.instructions if text not in matmul.body] == []
        assert matmul.local_bytes >= test.least_local_bytes
    assert len(tests) == {"hopper": 6, "mma": 2}[row]


@pytest.mark.usefixtures("on_cpu")
def test_wrong_dot_products_lead_to_a_cpu_target_without_them(native, context, caplog):
    if not native.target.hardware.features:
        pytest.skip("the processor has no packed dot products")
    targets = [faulty(faulty_targets.WrongDotProducts, each) for each in targets_for(native.device)[:2]]
    assert first_passing(context, targets) is targets[1]
    (message,) = caplog.messages
    assert "slower plain CPU kernels" in message
    assert "gave a wrong result" in message
    assert is_cached(context, targets[0])


@pytest.mark.usefixtures("on_cpu")
def test_a_path_that_was_not_taken_has_not_passed(native, context, portable, caplog):
    targets = [faulty(faulty_targets.NoPersistentKernel, native.target), portable.target]
    assert first_passing(context, targets) is portable.target
    assert "did not use the persistent kernel" in caplog.text


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (faulty_targets.Hanging, "a kernel hung"),
        (faulty_targets.Crashing, "ended with status -"),
        (faulty_targets.Unbuildable, "no_such_function"),
        (faulty_targets.OutOfMemory, "bytes is needed"),
    ],
)
def test_a_failure_that_may_not_recur_is_survived_and_not_cached(
    context, portable, caplog, monkeypatch, kind, reason
):
    if kind is faulty_targets.Hanging:
        monkeypatch.setattr(target_check, "_MOST_RUN_SECONDS", 1)
    target = faulty(kind, portable.target)
    assert first_passing(context, [target, portable.target]) is portable.target
    (message,) = caplog.messages
    assert reason in message
    assert not is_cached(context, target)


def test_the_last_target_is_given_up_for_a_fault_but_not_for_a_shortage(context, portable):
    short = faulty(faulty_targets.OutOfMemory, portable.target)
    assert first_passing(context, [short]) is short
    with pytest.raises(UnsupportedError, match=r"did not pass.*no_such_function"):
        first_passing(context, [faulty(faulty_targets.Unbuildable, portable.target)])


def test_a_feature_that_fails_is_dropped_alone(context, portable, caplog):
    target = faulty(faulty_targets.BadFeature, portable.target).with_features({"bad", "good"})
    assert first_passing(context, [target]) == target.with_features({"good"})
    (message,) = caplog.messages
    assert message.startswith("not using bad")
    assert "no_such_function" in message


def test_a_feature_is_not_used_unchecked(context, portable):
    short = faulty(faulty_targets.OutOfMemory, portable.target).with_features({"good"})
    assert not first_passing(context, [short]).hardware.features


BROKEN_BINDINGS = {
    "no import": "import sys\nsys.modules['pyopencl'] = None",
    "no symbols": "import pyopencl\npyopencl._cl.__file__ = 'libm.so.6'",
}


@pytest.mark.parametrize("fault", BROKEN_BINDINGS)
def test_a_broken_binding_leaves_the_other_backends_serving(start_server, tmp_path, fault):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_BINDINGS[fault])
    path = ":".join([str(tmp_path), *sys.path])
    server = start_server("--backends", "opencl,reference", env={"PYTHONPATH": path, "CLINFER_DEVICE": ""})
    with server.connect() as client:
        assert_array_equal(client.load_network(relu((4,))).run({"x": X})["y"], Y)
    assert server.log.count("the OpenCL binding (pyopencl) is broken") == 1


def test_a_server_without_opencl_checks_nothing(start_server, tmp_path):
    start_server("--backends", "reference", env={"XDG_CACHE_HOME": str(tmp_path)})
    assert not list(tmp_path.rglob("verdicts"))
