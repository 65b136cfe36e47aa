"""Runs pytest against a copy of the package, in a process that is forked from one which has imported torch."""

import multiprocessing
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from . import ROOT


# Most of a short run's time. None of them imports transformers, and the simulated GPUs may come after them.
PRELOADED = ["pytest", "torch", "torch._dynamo", "bitsandbytes", "scipy.optimize"]
# torch reads these when it is imported.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "USE_HUB_KERNELS": "0"}


@dataclass(frozen=True)
class Result:
    exit_code: int | None
    output: str


def run_tests(source: Path, tests: list[str], *options: str) -> Result:
    """Runs `tests` on simulated GPUs, against the package in the folder `source`."""
    os.environ.update(ENVIRONMENT)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", errors="replace") as log:
        process = context.Process(target=_run_pytest, args=(source, [*options, *tests], log.name))
        process.start()
        process.join()
        return Result(process.exitcode, log.read())


def _run_pytest(source: Path, arguments: list[str], log: str) -> None:
    if "transformers" in sys.modules:
        raise RuntimeError(f"transformers was imported before {source} was on the path.")
    paths = [str(source), str(ROOT / "utils")]
    sys.path[:0] = paths
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), RUN_SLOW="1")
    os.chdir(ROOT)
    with open(log, "w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.exit(int(pytest.main(["-q", "--tb=line", "--simulated-gpus=4", *arguments])))
