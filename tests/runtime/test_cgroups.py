"""The cores and memory that control groups leave to the process."""

import os

import pytest

from clinfer_server.backends import cgroups
from clinfer_server.backends.opencl.device import pocl

VERSION_1 = "3:cpuset:/\n2:cpu,cpuacct:/pod/box\n1:memory:/pod"


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))


def write(root, groups, files):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": groups}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
        ("0::/slice/unit", {"slice/cpu.max": "250000 100000", "slice/unit/cpu.max": "400000 100000"}, 3),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_the_least_quota_above_the_process_limits_its_cores(tmp_path, groups, files, cores):
    assert cgroups.usable_cores(write(tmp_path, groups, files)) == cores


def test_memory_limits_are_found_in_both_versions(tmp_path):
    files = {"memory/pod/memory.limit_in_bytes": 1000, "memory.max": "max", "unit/memory.max": 2000}
    assert cgroups.memory_limits(write(tmp_path, f"{VERSION_1}\n0::/unit", files)) == [1000, 2000]


@pytest.mark.parametrize(
    ("cores", "given", "threads", "pinned"),
    [(8, {}, "8", "1"), (2, {}, "2", None), (2, {"POCL_CPU_MAX_CU_COUNT": "3"}, "3", None)],
)
def test_pocl_gets_a_thread_for_each_usable_core(monkeypatch, cores, given, threads, pinned):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(pocl, "usable_cores", lambda: cores)
    with pocl.starting():
        assert (os.environ["POCL_MAX_PTHREAD_COUNT"], os.environ.get("POCL_AFFINITY")) == (threads, pinned)
