"""A real step before a capture. It loads the kernels, and finds the waits for the GPU that would spoil a capture."""

import threading
import traceback
import warnings
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from ....utils import import_utils
from .obstacles import NotReplayable


WAIT = "called a synchronizing"  # "CUDA operation" follows, or under ROCm "HIP operation"
_NOT_THE_CAUSE = (str(Path(torch.__file__).parent), str(Path(__file__).parent), warnings.__file__)
# Torch's debug mode and Python's warning filters are those of the whole process.
_one_at_a_time = threading.Lock()


def as_if_captured(step: Callable[[], Any]) -> Any:
    """Some of the library's checks read the GPU, and are left out while a stream is captured."""
    token = import_utils.rehearses_capture.set(True)
    try:
        return step()
    finally:
        import_utils.rehearses_capture.reset(token)


def rehearse(step: Callable[[], Any]) -> Any:
    sites, thread = list[str](), threading.current_thread()

    def note(message: Any, *args: Any, **kwargs: Any) -> None:
        if WAIT not in str(message):
            show(message, *args, **kwargs)
        elif threading.current_thread() is thread:
            sites.append(_site())

    with _one_at_a_time, warnings.catch_warnings():
        warnings.filterwarnings("always", f".*{WAIT}")
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        show, warnings.showwarning, mode = warnings.showwarning, note, torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            outputs = as_if_captured(step)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if sites:
        raise NotReplayable(f"the host waits for the GPU inside a step (a host read or an upload), at {sites[0]}")
    return outputs


def _site() -> str:
    frames = takewhile(lambda frame: frame.name != "__torch_function__", traceback.extract_stack())
    frame = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_CAUSE)][-1]
    return f"{frame.filename}:{frame.lineno}"
