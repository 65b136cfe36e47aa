"""
Runs each patch's tests with and without it. After a rebase, this names the patches that are needless.

Each is tried as a pull request would be: on pristine upstream, with only the patches that it depends on. One that
is meant for upstream must also pass the shared tests of plain behaviour.
"""

import compileall
import os
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from . import PACKAGE, PatchsetError, series, subset, upstream
from .runner import Result, run_tests
from .series import Patch


# What works on stock, and must work with each pull request.
PLAIN_BEHAVIOUR = "tests/plain"


def _problem(patch: Patch, stock: Path) -> str | None:
    tests, earlier = patch.trailers("Test"), series.dependencies(patch)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        shutil.copytree(stock, folder / PACKAGE, copy_function=os.link)
        subset.apply([*earlier, patch], folder)
        shared = [] if patch.is_fork_only else [PLAIN_BEHAVIOUR]
        if problem := _problem_with(run_tests(folder / "src", [*tests, *shared], "--exitfirst")):
            return problem
        subset.write(patch.files, earlier, folder)  # its modules stay, for the tests that import them
        if problem := _problem_without(run_tests(folder / "src", tests, "--exitfirst")):
            return problem
        if patch.is_fork_only or not earlier:
            return None
        subset.write([file for each in earlier for file in each.files], [], folder)  # pristine
        return _problem_without(run_tests(folder / "src", tests, "--exitfirst"))


def _problem_with(result: Result) -> str | None:
    if result.exit_code == pytest.ExitCode.OK:
        return None
    if f"FAILED {PLAIN_BEHAVIOUR}/" in result.output:
        return f"breaks plain behaviour:\n{result.output[-1500:]}"
    return f"fails its tests, or lacks a `Depends:` line:\n{result.output[-1500:]}"


def _problem_without(result: Result) -> str | None:
    if result.exit_code == pytest.ExitCode.OK:
        return "is needless: its tests pass without it"
    # Tests that do not even load show nothing about the patch.
    if result.exit_code != pytest.ExitCode.TESTS_FAILED or "during collection" in result.output:
        return f"has tests that do not run without it:\n{result.output[-1500:]}"
    return None


def prove(names: list[str]) -> None:
    patches = [series.find(name) for name in names] or series.read()
    unproven = []
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        stock = Path(temporary)
        upstream.copy(upstream.fetched(), stock)
        compileall.compile_dir(stock, quiet=1, rx=re.compile(r"/models/(?!auto/)"))  # once, for all runs to link to
        for patch, problem in zip(patches, pool.map(lambda patch: _problem(patch, stock), patches)):
            print(f"{patch.name} {problem or 'is needed'}", flush=True)
            unproven += [patch.name] * bool(problem)
    if unproven:
        raise PatchsetError(f"These patches are not proven: {', '.join(unproven)}")
