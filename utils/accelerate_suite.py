"""Runs accelerate's `test_big_modeling.py` on simulated GPUs. A test that passes on stock must pass on ours."""

import importlib.metadata
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from xml.etree import ElementTree

from patchset import ROOT, upstream


def fetch_tests() -> Path:
    """From the sdist of the installed version."""
    version = importlib.metadata.version("accelerate")
    folder = ROOT / "build" / f"accelerate-{version}"
    if not folder.exists():
        download = ["download", "--quiet", "--no-deps", "--no-binary=accelerate", "--dest", str(folder.parent)]
        subprocess.run([sys.executable, "-m", "pip", *download, f"accelerate=={version}"], check=True)
        with tarfile.open(f"{folder}.tar.gz") as archive:
            archive.extractall(folder.parent, filter="data")
    return folder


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
    folder = fetch_tests()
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
