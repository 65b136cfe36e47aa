"""
Sends all copies between two GPUs through the host, once their direct copies have proved corrupt.

Hooks, models and caches all copy by a few functions of torch. Those are wrapped for the whole process, from the first
such pair on. The source goes to the CPU in a step that autograd sees, so its gradient returns the same way.
"""

import functools
from collections.abc import Callable, Iterable
from itertools import combinations
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._device import _device_constructors

from .torch_calls import MOVES, WRITES, requested_device


# The indices of two GPUs, the lower one first
Pair: TypeAlias = tuple[int, int]
# For each function that writes: the position of its source, and the keywords that may name it
SOURCES = {"copy_": (1, ("other", "src")), "__setitem__": (2, ())}

pairs: set[Pair] = set()


def add(pair: Pair) -> None:
    """From now on, copies between these GPUs go through the host."""
    if not pairs:
        _wrap_torch()
    pairs.add(pair)


def is_used_among(devices: Iterable[torch.device]) -> bool:
    """Whether copies between some two of `devices` go through the host."""
    gpus = {device.index for device in devices if device.type == "cuda"}
    return not pairs.isdisjoint(combinations(sorted(gpus), 2))


def _wrap_torch() -> None:
    _device_constructors()  # `with torch.device(...)` must know the original `as_tensor`, and lists them only once
    torch.as_tensor = _moving_through_host(torch.as_tensor)
    for name in MOVES:
        setattr(Tensor, name, _moving_through_host(getattr(Tensor, name)))
    for name in WRITES:
        setattr(Tensor, name, _writing_through_host(getattr(Tensor, name)))


def _moving_through_host(move: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that returns its first argument on another device."""

    @functools.wraps(move)
    def routed(*args: Any, **kwargs: Any) -> Any:
        if args and _is_on_a_gpu(args[0]):
            destination = requested_device(move.__name__, args, kwargs)
            args = (_sent_towards(destination, args[0]), *args[1:])
        return move(*args, **kwargs)

    return routed


def _writing_through_host(write: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that writes another of its arguments into its tensor."""
    position, keywords = SOURCES[write.__name__]

    @functools.wraps(write)
    def routed(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position and _is_on_a_gpu(args[position]):
            args = (*args[:position], _sent_towards(args[0].device, args[position]), *args[position + 1 :])
        for keyword in keywords:
            if _is_on_a_gpu(kwargs.get(keyword)):
                kwargs[keyword] = _sent_towards(args[0].device, kwargs[keyword])
        return write(*args, **kwargs)

    return routed


def _is_on_a_gpu(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _sent_towards(destination: torch.device | None, source: Tensor) -> Tensor:
    """`source` on the host, if it cannot be copied straight to `destination`."""
    if destination is not None and is_used_among([source.device, destination]):
        return Tensor.cpu(source)  # bitsandbytes' own `cpu` would take the scales along
    return source
