import socket

import gpu_report

from patchset import ROOT
from transformers.doctor.outcome import Outcome, Status
from transformers.doctor.report import Report


def findings(status):
    return Report({"torch": "2.13.0"}, {"copies": Outcome(status, "")})


def test_the_report_has_the_results_and_nothing_of_this_machine(tmp_path):
    secrets = (
        f"{ROOT}/tests/a.py::test_b failed in /home/someone/venv/x.py:3 on {socket.gethostname()}, see https://a.b/c"
    )
    good = gpu_report.Part("Good", ["-c", "import os; print(os.environ['SHOWN'], 'passed, 2 skipped in 1.0s')"], True)
    bad = gpu_report.Part("Bad", ["-c", f"raise SystemExit({secrets!r})"])

    assert not gpu_report.write_report(findings(Status.OK), [good, bad], tmp_path / "report.md", {"SHOWN": "3"})

    text = (tmp_path / "report.md").read_text()
    assert text.startswith(f"# GPU report\n\n{findings(Status.OK)}\n")
    assert "## Good: 3 passed, 2 skipped\n" in text and "## Bad: FAILED" in text
    assert text.count("under four aliases") == 1
    assert "\ntests/a.py::test_b failed in <path>:3 on <name>, see <url>\n" in text


def test_a_wrong_result_of_the_doctor_fails_the_report(tmp_path):
    good = gpu_report.Part("Good", ["-c", "pass"])
    assert gpu_report.write_report(findings(Status.UNAVAILABLE), [good], tmp_path / "report.md", {})
    assert not gpu_report.write_report(findings(Status.WRONG), [good], tmp_path / "report.md", {})
