"""A real step before a capture. It loads the kernels, and finds the waits for the GPU that would spoil a capture."""

import threading
import traceback
import warnings
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

import torch

from ....utils import import_utils
from .obstacles import NotReplayable


WAIT = "called a synchronizing"  # "CUDA operation" follows, or under ROCm "HIP operation"
_NOT_THE_CAUSE = (str(Path(torch.__file__).parent), str(Path(__file__).parent), warnings.__file__)
# Torch's debug mode and Python's warning filters are those of the whole process.
_one_at_a_time = threading.Lock()

Result = TypeVar("Result")


def as_if_captured(step: Callable[[], Result]) -> Result:
    """Runs `step` without those of the library's checks that read the GPU, as a capture would."""
    token = import_utils.rehearses_capture.set(True)
    try:
        return step()
    finally:
        import_utils.rehearses_capture.reset(token)


def rehearse(step: Callable[[], Result]) -> Result:
    """Runs `step`, and raises `NotReplayable` if the host waits for the GPU in it."""
    wait_sites: list[str] = []
    thread = threading.current_thread()

    def note_wait(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if WAIT not in str(message):
            show_warning(message, *args, **kwargs)
        elif threading.current_thread() is thread:
            wait_sites.append(_wait_site())

    with _one_at_a_time, warnings.catch_warnings():
        warnings.filterwarnings("always", f".*{WAIT}")
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        show_warning = warnings.showwarning
        warnings.showwarning = note_wait
        previous_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            outputs = as_if_captured(step)
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    if wait_sites:
        raise NotReplayable(
            f"the host waits for the GPU inside a step (a host read or an upload), at {wait_sites[0]}",
            "Keep that value on the GPU if the code is yours, or pass `use_cuda_graph=False`",
        )
    return outputs


def _wait_site() -> str:
    """The file and line of the innermost frame outside torch and this package."""
    frames = takewhile(lambda frame: frame.name != "__torch_function__", traceback.extract_stack())
    candidates = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_CAUSE)]
    frame = candidates[-1]
    return f"{frame.filename}:{frame.lineno}"
