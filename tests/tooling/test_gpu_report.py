import socket

import gpu_report

from patchset import ROOT


def test_the_report_has_the_results_and_nothing_of_this_machine(tmp_path):
    secrets = (
        f"{ROOT}/tests/a.py::test_b failed in /home/someone/venv/x.py:3 on {socket.gethostname()}, see https://a.b/c"
    )
    steps = {"Good": ["-c", "print('3 passed')"], "Bad": ["-c", f"raise SystemExit({secrets!r})"]}

    assert not gpu_report.write_report(steps, tmp_path / "report.md")

    text = (tmp_path / "report.md").read_text()
    assert "| torch | 2." in text and "## Good: passed\n\n````\n3 passed" in text and "## Bad: failed" in text
    assert "\ntests/a.py::test_b failed in <path>:3 on <name>, see <url>\n" in text
