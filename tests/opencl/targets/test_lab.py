"""How the lab judges a kernel from a driver's reports. `make lab` has the real drivers."""

import pytest

from clinfer.descriptions import NetworkOptions
from clinfer_server.runtime import Settings
from clinfer_server.runtime.offline import generate_for
from tests.digits import MODEL
from tools.lab.compilers import Report
from tools.lab.kernels import fit


@pytest.fixture(scope="module")
def kernel():
    kernels = generate_for("intel-xe", MODEL, Settings(), NetworkOptions()).kernels
    return max(kernels.values(), key=lambda each: each.kernel.grid.group_size)


def allowing(items):
    def report(text):
        launched = text.group_size * (text.group_size <= items)
        return Report(max_group_size=items, free_local_bytes=0, launched_with=launched)

    return report


def test_a_kernel_is_judged_in_the_form_that_fits(kernel):
    assert not fit(kernel, allowing(1024)).was_regenerated
    outcome = fit(kernel, allowing(8))
    assert (outcome.fault, outcome.was_regenerated) == ("", True)
    assert outcome.kernel.group_size <= 8


def test_a_launch_that_is_always_refused_is_a_fault(kernel):
    report = Report(max_group_size=1024, free_local_bytes=0, launched_with=0)
    assert fit(kernel, lambda text: report).fault == "is refused"


@pytest.mark.parametrize(("error", "is_fault"), [("k.cl:3:9: error: no such", True), ("out of waves", False)])
def test_a_smaller_form_excuses_a_failed_build_unless_the_source_was_wrong(kernel, error, is_fault):
    outcome = fit(kernel, lambda text: Report(error if text.name == kernel.kernel.name else ""))
    assert bool(outcome.fault) == is_fault
