"""Carries what torch keeps per thread over to the thread that drafts."""

import contextvars
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily


def as_in_this_thread(devices: list[torch.device]) -> Callable[..., Any]:
    """Returns `run(function, *args)`, for another thread that touches `devices`. The last is its current one."""
    is_inference = torch.is_inference_mode_enabled()
    modes = _get_current_function_mode_stack()
    kinds = {"cpu", *(device.type for device in devices)}
    autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    streams = [torch.cuda.current_stream(device) for device in devices if device.type == "cuda"]
    context = contextvars.copy_context()

    def run(function: Callable[..., Any], *args: Any) -> Any:
        with ExitStack() as stack:
            for _ in _get_current_function_mode_stack():
                stack.enter_context(_pop_mode_temporarily())
            for mode in modes:
                # Not `with mode`: a default device's `__enter__` also changes global state.
                torch.overrides._push_mode(mode)
                stack.callback(torch.overrides._pop_mode)
            stack.enter_context(torch.inference_mode() if is_inference else torch.no_grad())
            for kind, dtype in autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            for stream in streams:
                stack.enter_context(torch.cuda.device(stream.device))
                stack.enter_context(torch.cuda.stream(stream))
            return context.run(function, *args)

    return run
