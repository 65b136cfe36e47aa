"""The command, its table, and the processes that its checks run in."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from patchset import ROOT
from simulated_gpus import faults
from transformers.cli.transformers import app
from transformers.doctor import processes, report
from transformers.doctor.checks import CHECKS, Check
from transformers.doctor.outcome import Outcome, Status
from transformers.doctor.privacy import scrubbed

from ..faulty_machines import needs_faults


def only(*names):
    return mock.patch.object(report, "CHECKS", [check for check in CHECKS if check.name in names])


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)


@needs_faults
def test_a_crash_ends_only_its_own_check(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    with only("copies", "bus"), faults.crash_at("copy"):
        result = doctor("--json")
    findings = json.loads(result.stdout)
    assert (result.exit_code, findings["passed"]) == (1, False)
    assert {name: each["status"] for name, each in findings["checks"].items()} == {"copies": "crashed", "bus": "ok"}
    assert "signal 9" in findings["checks"]["copies"]["detail"]
    assert findings["machine"]["GPU 0, 1, 2, 3"].startswith("Simulated GPU, 16 GiB")
    assert len(json.loads((tmp_path / "anydevice" / "bus.json").read_text())) == 4


@needs_faults
@pytest.mark.parametrize("seconds", [1, pytest.param(20, marks=pytest.mark.long)])
def test_a_check_that_hangs_is_ended(seconds):
    """After one second its process is still starting."""
    with only("copies"), faults.hang_at("copy"):
        result = doctor("--time-limit", str(seconds))
    assert result.exit_code == 1 and f"| copies | **hung** | It had not ended after {seconds} s." in result.stdout
    assert not processes.multiprocessing.active_children()


def last_words():
    print(f"No luck in {Path.home()}/secret/file.py", file=sys.stderr, flush=True)
    os._exit(3)


@pytest.mark.long
def test_the_last_words_of_a_process_are_scrubbed(capfd):
    outcome = processes.run_in_a_process(Check("dying", last_words), time_limit=120)
    assert outcome.detail == "Its process ended with status 3. It last printed: No luck in <path>."
    assert "secret" not in capfd.readouterr().err


@pytest.mark.parametrize("status", Status)
def test_the_exit_status_and_the_row(status):
    with mock.patch.object(report, "run_checks", return_value={"pinned": Outcome(status, "a | <path>.", "Do this.")}):
        result = doctor()
    fails = status.value in ("wrong", "crashed", "hung")
    assert result.exit_code == fails
    assert result.stdout.splitlines()[-1].endswith(r" | a \| \<path>. Do this. |")
    assert (f"**{status.value}**" in result.stdout) == fails and "| torch " in result.stdout


def test_a_timed_check_runs_alone():
    running, company = set(), {}

    def run(check, _):
        running.add(check.name)
        time.sleep(0.05)
        company[check.name] = len(running) - 1
        running.remove(check.name)

    checks = [Check("timed", None, is_timed=True), Check("first", None), Check("second", None)]
    with mock.patch.multiple(processes, run_in_a_process=run, usable_cores=lambda: 8):
        assert list(processes.run_checks(checks, time_limit=1)) == ["timed", "first", "second"]
    assert company["timed"] == 0 < company["first"] + company["second"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("in /srv/venv/x.py:3, and ~/a and ../b/c", "in <path>:3, and <path> and <path>"),
        ("cannot write to /scratch", "cannot write to <path>"),
        (r"File 'C:\Users\Ann Lee\x.py' or D:\\data\\y", "File '<path>' or <path>"),
        ("/home/Ann Lee/.cache/x failed", "<path> failed"),
        ("ann on NODE7.lab.example, node7 and cache_ann", "<name> on <name>, <name> and cache_<name>"),
        ("see https://a.example/c", "see <url>"),
        ("25 GB/s, 3 / 4, cannot, tests/a/b.py", "25 GB/s, 3 / 4, cannot, tests/a/b.py"),
    ],
)
def test_scrubbing(text, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ann Lee")
    monkeypatch.setattr("socket.gethostname", lambda: "node7.lab.example")
    monkeypatch.setattr("getpass.getuser", lambda: "ann")
    assert scrubbed(text) == expected


@pytest.mark.long
@pytest.mark.native
def test_the_whole_command_on_simulated_gpus(tmp_path):
    settings = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "utils")]))
    script = Path(sys.executable).with_name("transformers")
    command = [sys.executable, "-m", "simulated_gpus", "2", script, "doctor", "--json"]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=True)
    assert [each["status"] for each in json.loads(result.stdout)["checks"].values()] == ["ok"] * len(CHECKS)
    assert scrubbed(result.stdout) == result.stdout
