"""
Brings an optimizer's state to where its parameters live, at its next step.

A parameter does not know its optimizers, so this is a hook on all of them. It is registered at the first move.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .offload.pages import host_view, mapped_copy, on_host


LAST_MOVE = "_last_move"


class _Moves:
    count = 0
    # The count at each optimizer's last step. Other state stays as it is: some optimizers offload theirs on purpose.
    seen_by: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()


def note_move(parameter: Tensor) -> None:
    _watch_moves()
    _Moves.count += 1
    vars(parameter)[LAST_MOVE] = _Moves.count


@functools.cache
def keep_state_pinned() -> None:
    """From now on, state for a pinned parameter goes to locked RAM, whether a step creates it or it is loaded."""
    register_optimizer_step_post_hook(_pin_new_state)
    # `load_state_dict` sends each tensor to its parameter's device by this, and has no hook for all optimizers.
    send = Optimizer._process_value_according_to_param_policy

    def send_and_pin(parameter: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        value = send(parameter, *args, **kwargs)
        is_moment = host_view(parameter) is not None and value.shape == parameter.shape
        return _beside(parameter, value) if is_moment else value

    Optimizer._process_value_according_to_param_policy = staticmethod(send_and_pin)  # type: ignore[method-assign, assignment]


@functools.cache
def _watch_moves() -> None:
    register_optimizer_step_pre_hook(_follow_moves)


def _follow_moves(optimizer: Optimizer, *_: Any) -> None:
    seen = _Moves.seen_by.get(optimizer, 0)
    if seen == _Moves.count:
        return
    for group, parameter, state in _states(optimizer):
        if vars(parameter).get(LAST_MOVE, 0) <= seen:
            continue
        counts_on_cpu = not group.get("fused") and not group.get("capturable")
        for name, value in state.items():
            is_count = name == "step" and counts_on_cpu
            if isinstance(value, Tensor) and not is_count:
                state[name] = _beside(parameter, value)
    _Moves.seen_by[optimizer] = _Moves.count


def _pin_new_state(optimizer: Optimizer, *_: Any) -> None:
    for _group, parameter, state in _states(optimizer):
        if host_view(parameter) is not None:
            for name, value in state.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape and value.is_cuda:
                    state[name] = _beside(parameter, value)


def _states(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Tensor, dict[str, Any]]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter in optimizer.state:
                yield group, parameter, optimizer.state[parameter]


def _beside(parameter: Tensor, value: Tensor) -> Tensor:
    was_pinned = host_view(value) is not None
    belongs_pinned = host_view(parameter) is not None and value.shape == parameter.shape
    with torch.inference_mode(False):
        if not belongs_pinned:
            return on_host(value).to(parameter.device, copy=was_pinned)
        if was_pinned and value.device == parameter.device:
            return value
        return mapped_copy(on_host(value), parameter.device)
