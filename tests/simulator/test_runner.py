import os
import subprocess
import sys

import pytest

from patchset import ROOT


pytestmark = pytest.mark.native

SCRIPT = """
import sys, threading, torch
from simulated_gpus import count_traffic
with count_traffic() as traffic:
    thread = threading.Thread(target=lambda: torch.ones(4, device="cuda:2").to("cuda:1").sum().item())
    thread.start()
    thread.join()
print(torch.cuda.device_count(), sys.argv[1:], traffic)
"""


def run(folder, *args):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "utils")}
    return subprocess.run([sys.executable, "-m", *args], cwd=folder, env=environment, capture_output=True, text=True)


def test_runs_a_script_and_counts_its_traffic(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = run(tmp_path, "simulated_gpus", "3", "script.py", "--flag")
    assert result.stdout == "3 ['--flag'] Traffic(copies=1, bytes=16, syncs=1)\n"


def test_a_skip_on_simulated_gpus_fails(tmp_path):
    (tmp_path / "test_it.py").write_text("import unittest\n@unittest.skip('why')\ndef test_it(): pass")
    assert "1 skipped" in run(tmp_path, "pytest", "-p", "simulated_gpus.pytest_plugin").stdout
    assert "1 failed" in run(tmp_path, "pytest", "-p", "simulated_gpus.pytest_plugin", "--simulated-gpus=2").stdout
