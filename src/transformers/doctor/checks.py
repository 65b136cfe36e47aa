"""The list of checks, and what each needs."""

from collections.abc import Callable
from typing import NamedTuple

from ..placement.device_maps import ACCELERATE
from . import link_checks, model_checks
from .machine import gpu_count, has_accelerate
from .outcome import REPORT_IT, Outcome, Status
from .privacy import first_line


class Check(NamedTuple):
    name: str
    function: Callable[[], Outcome]
    gpus: int = 0
    needs_accelerate: bool = False
    # Whether it measures time, and so must run alone
    is_timed: bool = False

    def skipped(self) -> Outcome | None:
        """Why it cannot run on this machine, if it cannot."""
        if gpu_count() < self.gpus:
            return Outcome(Status.SKIPPED, "It needs a GPU." if self.gpus == 1 else f"It needs {self.gpus} GPUs.")
        if self.needs_accelerate and not has_accelerate():
            return Outcome(Status.SKIPPED, "It needs accelerate.", f"Run `pip install '{ACCELERATE}'`.")
        return None

    def run(self) -> Outcome:
        """In this process. An error becomes an outcome."""
        try:
            return self.function()
        except Exception as error:
            text = f"{type(error).__name__}: {first_line(str(error))}."
            if "out of memory" in str(error):
                return Outcome(Status.UNAVAILABLE, text, "Stop the programs that fill the GPU.")
            return Outcome(Status.CRASHED, text, REPORT_IT)


CHECKS = (
    Check("copies", link_checks.check_copies, gpus=2),
    Check("split", model_checks.check_split, gpus=2, needs_accelerate=True),
    Check("offloaded", model_checks.check_offloaded, needs_accelerate=True),
    Check("pinned", model_checks.check_pinned, gpus=1, needs_accelerate=True),
    Check("cached", model_checks.check_cached, gpus=1, needs_accelerate=True),
    Check("drafted", model_checks.check_drafted),
    Check("replayed", model_checks.check_replayed, gpus=1),
    Check("bus", link_checks.check_bus, gpus=1, is_timed=True),
)
