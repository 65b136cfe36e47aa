"""
Runs accelerate's `test_big_modeling.py` on simulated GPUs. A test that passes on stock must pass on ours.

Those that expect `meta` weights are no exception: they offload plain modules, which keep accelerate's own hooks.
"""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import sdists
from patchset import upstream


def run(folder: Path, report: Path, path: list[str]) -> None:
    simulation = ["-p", "simulated_gpus.pytest_plugin", "--simulated-gpus=4"]
    isolation = ["-c", os.devnull, f"--rootdir={folder}", "--noconftest"]
    tests = "tests/test_big_modeling.py"
    report.unlink(missing_ok=True)
    subprocess.run(
        [sys.executable, "-m", "pytest", *simulation, *isolation, f"--junit-xml={report}", tests],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path), "RUN_SLOW": "1"},
        stdout=subprocess.DEVNULL,
    )


def main() -> int:
    folder = sdists.unpacked("accelerate", importlib.metadata.version("accelerate"))
    ours = [str(Path(path).resolve()) for path in os.environ["PYTHONPATH"].split(os.pathsep)]
    paths = {"stock": [str(upstream.folder(upstream.fetched()).parent), *ours], "ours": ours}
    # In turn: the tests of tied weights fill much of the memory.
    for name, path in paths.items():
        run(folder, folder / f"{name}.xml", path)

    passed = {}
    for name in paths:
        cases = list(ElementTree.parse(folder / f"{name}.xml").iter("testcase"))
        passed[name] = {case.attrib["name"] for case in cases if len(case) == 0}
        print(f"{name}: {len(passed[name])} of {len(cases)} pass")
    for test in sorted(broken := passed["stock"] - passed["ours"]):
        print(f"Passes on stock alone: {test}")
    return int(bool(broken) or not passed["stock"])


if __name__ == "__main__":
    sys.exit(main())
