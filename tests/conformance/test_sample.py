"""A seeded sample of ONNX's cases, and the checks that judge them. `make conformance` runs them all."""

import random
import subprocess
import sys

import numpy as np
import pytest

from clinfer_server import Runtime
from tests.conformance.cases import PASSED, REFUSED, WRONG, judge

SAMPLE = 16


def test_a_sample_passes_or_is_refused(cases, opencl):
    verdicts = {name: judge(opencl, cases[name]) for name in random.Random(0).sample(sorted(cases), SAMPLE)}
    assert not {name: reason for name, (verdict, reason) in verdicts.items() if verdict == WRONG}
    assert [verdict for verdict, _ in verdicts.values()].count(PASSED) >= SAMPLE * 3 // 4


def test_what_opencl_refuses_passes_on_a_fallback(cases, opencl):
    verdict, reason = judge(opencl, cases["det_2d"])
    assert verdict == REFUSED
    assert "Det" in reason
    with Runtime() as runtime:
        assert judge(runtime, cases["det_2d"]) == (PASSED, "")


@pytest.mark.parametrize("spoil", [lambda y: y + 0.01, lambda y: y[None], np.float64])
def test_another_value_shape_or_type_is_wrong(cases, opencl, spoil):
    case = cases["relu"]
    assert judge(opencl, case._replace(outputs=list(map(spoil, case.outputs))))[0] == WRONG


def test_the_command_reports_each_list_of_backends(pytestconfig):
    command = [sys.executable, "-m", "tests.conformance", "^(relu|det_2d)$"]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert "opencl: of 2 cases, 1 passed, 1 refused, 0 wrong" in output
    assert "opencl,cpu,reference: of 2 cases, 2 passed, 0 refused, 0 wrong" in output
