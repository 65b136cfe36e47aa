"""Carries what torch keeps per thread over to the thread that drafts."""

import contextvars
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily


def as_in_this_thread(device: torch.device) -> Callable[..., Any]:
    """Returns `run(function, *args)`, for another thread that computes on `device`."""
    is_inference, modes = torch.is_inference_mode_enabled(), _get_current_function_mode_stack()
    autocast = {
        kind: torch.get_autocast_dtype(kind) for kind in {"cpu", device.type} if torch.is_autocast_enabled(kind)
    }
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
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
            if stream is not None:
                stack.enter_context(torch.cuda.device(device))
                stack.enter_context(torch.cuda.stream(stream))
            return context.run(function, *args)

    return run
