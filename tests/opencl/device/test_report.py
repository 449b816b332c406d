"""`clinfer devices --report`."""

import getpass
import json
import socket

from hypothesis import given
from hypothesis import strategies as st

from clinfer_server.backends.opencl.execution.isolation import Verdict
from clinfer_server.backends.opencl.execution.target_check import Checked
from clinfer_server.backends.opencl.tuning.calibration import Calibration
from clinfer_server.cli import device_report
from clinfer_server.cli.redaction import redactor


def test_the_report_has_each_features_outcome_and_the_rates(portable, monkeypatch, tmp_path):
    target = portable.target.with_features({"bad"})
    checked = Checked(Verdict("passed"), target.with_features(()), {"bad": "it gave a wrong result"})

    def calibrate(caches, passing):
        assert not passing.hardware.features
        return Calibration("passed", "", rates={"flops": 2 if passing.half_precision else 1})

    monkeypatch.setattr(device_report, "targets_for", lambda *_, **__: [target])
    monkeypatch.setattr(device_report, "check", lambda *_: checked)
    monkeypatch.setattr(device_report, "calibrate", calibrate)
    device_report.write_report(file := tmp_path / "report.json", str(portable.device.index), portable=True)
    device = json.loads(file.read_text())["devices"][portable.device.index]
    assert (device["target"], device["checks"][0]["tests"][0]) == ("portable", "one kernel")
    assert device["checks"][0]["features"]["bad"]["reason"] == "it gave a wrong result"
    assert [device["rates"][precision]["rates"]["flops"] for precision in ("fp32", "fp16")] == [1, 2]


def test_the_report_says_why_a_gpu_fails_and_nothing_private(machine, clinfer_on, tmp_path):
    private = [socket.gethostname(), getpass.getuser(), "swordfish", str(tmp_path)]
    gpus = "unbuildable", "Radeon old"
    variables = machine(*gpus, GOSSIP=" ".join(private), CLINFER_TOKEN="swordfish")
    done = clinfer_on(variables, "devices", "--device=gpu", "--report", file := tmp_path / "report.json")
    assert done.returncode == 0, done.stderr
    report = json.loads(file.read_text())
    unbuildable, old, cpu = report["devices"]
    assert all(device["limits"]["max_work_group_size"] > 0 for device in report["devices"])

    (check,) = unbuildable["checks"]
    assert (
        "(INVALID_BUILD_OPTIONS): gfx.bc is missing; set by <private> <private> <private> " in check["reason"]
    )
    assert "swordfish" not in file.read_text()
    assert str(tmp_path.parent) not in file.read_text()
    assert "OpenCL C 1.1" in old["fault"]
    assert "RUSTICL_ENABLE=radeonsi" in " ".join(report["advice"])
    assert "checks" not in cpu


def test_with_no_driver_the_report_says_so(clinfer_on, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clinfer_on({"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}, "devices", "--report")
    report = json.loads((tmp_path / "clinfer-report.json").read_text())
    assert report["fault"] == "no OpenCL device was found"
    assert report["advice"][0] == "No driver is registered: <private> has no .icd file."


@given(
    st.sampled_from(["", "in ", "'", "=", "(", "\n", "lib:"]),
    st.sampled_from(["/", "~/", "./", "/home/"]),
    st.lists(st.text("xyz.-_é", max_size=3).map("q{}q".format), min_size=1, max_size=3),
)
def test_no_part_of_a_path_is_left(before, start, parts):
    assert redactor()(f"{before}{start}{'/'.join(parts)}:3: 1/2") == f"{before}<private>:3: 1/2"
