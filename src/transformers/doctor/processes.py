"""Runs each check in a process of its own, so that a crash or a lasting CUDA error ends only that check."""

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from ..utils import logging
from .checks import Check
from .machine import usable_cores
from .outcome import REPORT_IT, Outcome, Status
from .privacy import first_line


# Each process takes some hundred MiB of the first GPU.
MOST_AT_ONCE = 4
SECONDS_TO_END = 5
HUNG_CURE = "On a slow or busy machine, raise `--time-limit`. Otherwise report it, with this table."


def run_checks(checks: Sequence[Check], time_limit: float) -> dict[str, Outcome]:
    """Runs them side by side, and then the timed ones alone. Each may take `time_limit` seconds."""

    def outcome_of(check: Check) -> Outcome:
        return check.skipped() or run_in_a_process(check, time_limit)

    untimed = [check for check in checks if not check.is_timed]
    with ThreadPoolExecutor(min(MOST_AT_ONCE, usable_cores())) as threads:
        outcomes = dict(zip(untimed, threads.map(outcome_of, untimed)))
    outcomes |= {check: outcome_of(check) for check in checks if check.is_timed}
    return {check.name: outcomes[check] for check in checks}


def run_in_a_process(check: Check, time_limit: float) -> Outcome:
    context = multiprocessing.get_context("spawn")  # a forked process cannot use CUDA
    receiver, sender = context.Pipe(duplex=False)
    with receiver, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        log = Path(folder) / "log"
        log.touch()
        process = context.Process(target=_child, args=(check, sender, log), daemon=True)
        with sender:  # once the child alone holds it, its death ends the wait
            process.start()
        try:
            if receiver.poll(time_limit):
                return receiver.recv()
            return Outcome(Status.HUNG, f"It had not ended after {time_limit:g} s.", HUNG_CURE)
        except (EOFError, BrokenPipeError):
            process.join(SECONDS_TO_END)
            return _died(process.exitcode, log.read_text(errors="replace"))
        finally:
            process.kill()
            process.join(SECONDS_TO_END)


def _child(check: Check, sender: Connection, log: Path) -> None:
    """What it prints may have paths, so that goes to `log`. Its files go beside that, for the parent to remove."""
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    tempfile.tempdir = str(log.parent)
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    sender.send(check.run())


def _died(exit_code: int | None, output: str) -> Outcome:
    if exit_code is not None and exit_code < 0:
        detail = f"Its process was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})."
    else:
        detail = f"Its process ended with status {exit_code}."
    if lines := output.strip().splitlines():
        detail += f" It last printed: {first_line(lines[-1])}."
    return Outcome(Status.CRASHED, detail, REPORT_IT)
