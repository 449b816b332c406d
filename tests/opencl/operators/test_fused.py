"""ONNX Runtime's fused operators, expanded and run on the device."""

import pytest

from tests.opencl.harness import assert_close, prepare, run
from tests.passes.fused_cases import CASES

FIRST_OF_EACH = {name.split()[0]: case for name, case in reversed(CASES.items())}


@pytest.mark.parametrize("op", FIRST_OF_EACH)
def test_a_fused_operator_runs_on_the_device(native, op):
    case = FIRST_OF_EACH[op]
    with prepare(native, case.model(11)) as executable:
        assert_close(run(executable, case.feeds), case.expected(), case.tolerance)
