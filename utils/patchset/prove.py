"""Runs each patch's tests with and without it. After a rebase, this names the patches that are needless."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from . import ROOT, PatchsetError, package, series, subset, upstream
from .series import Patch


def run_tests(source: Path, tests: list[str], *options: str, root: Path = ROOT) -> subprocess.CompletedProcess:
    """Runs `tests` on simulated GPUs, against the package in the folder `source`."""
    environment = {"PYTHONPATH": os.pathsep.join(map(str, [source, ROOT / "utils"])), "RUN_SLOW": "1"}
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=line", "--simulated-gpus=4", *options, *tests],
        cwd=root,
        env=os.environ | environment | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def _verdict_without(patch: Patch, whole: Path) -> str | None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        # Links, with the compiled files.
        shutil.copytree(whole / "src", folder / "src", copy_function=os.link)
        subset.write(patch.files, [other for other in series.read() if other != patch], folder)
        result = run_tests(folder / "src", patch.trailers("Test"), "--exitfirst")
    # Tests that do not even load show nothing about the patch.
    is_loaded = "error during collection" not in result.stdout and "errors during collection" not in result.stdout
    if is_loaded and result.returncode == pytest.ExitCode.TESTS_FAILED:
        verdict = None
    elif is_loaded and result.returncode == pytest.ExitCode.OK:
        verdict = "is needless: its tests pass without it"
    else:
        verdict = f"has tests that do not run without it:\n{result.stdout[-1500:]}"
    print(f"{patch.name} {verdict or 'is needed'}", flush=True)
    return verdict


def prove(names: list[str]) -> None:
    patches = [series.find(name) for name in names] or series.read()
    with tempfile.TemporaryDirectory() as temporary:
        whole = Path(temporary)
        package.assemble(upstream.fetched(), whole)
        tests = sorted({test for patch in patches for test in patch.trailers("Test")})
        result = run_tests(whole / "src", tests, "--numprocesses=auto", "--maxprocesses=8")
        if result.returncode:
            raise PatchsetError(f"The tests fail with all patches:\n{result.stdout[-4000:]}")
        print(f"With all patches: {result.stdout.splitlines()[-1]}", flush=True)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            verdicts = list(pool.map(lambda patch: _verdict_without(patch, whole), patches))
    if unproven := [patch.name for patch, verdict in zip(patches, verdicts) if verdict]:
        raise PatchsetError(f"No test needs these patches: {', '.join(unproven)}")
