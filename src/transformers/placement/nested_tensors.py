"""Finds and moves the tensors in the arguments or the result of a call, however they are nested."""

from collections import UserDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .direct_copies import check_pairs


def devices_in(values: Iterable[Any]) -> list[torch.device]:
    """The device of each tensor, in order. CPU scalars are left out, since they serve on any device."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.ndim or not value.is_cpu:
                found.append(value.device)
        elif isinstance(value, (dict, UserDict)):
            found += devices_in(value.values())
        elif isinstance(value, (list, tuple)):
            found += devices_in(value)
    return found


def tensors_in(operands: Iterable[Any]) -> list[Tensor]:
    """For the operands of a torch call, which are nested only in plain lists and tuples."""
    found = []
    for value in operands:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += tensors_in(value)
    return found


def moved(value: Any, device: torch.device) -> Any:
    """`value` itself, unless a tensor in it has to move."""
    if all(source == device for source in devices_in([value])):
        return value
    if isinstance(value, Tensor):
        if not torch.compiler.is_compiling():
            check_pairs([value.device, device])
        return value.to(device)
    return with_items(value, lambda item: moved(item, device))


def with_items(container: Any, change: Callable[[Any], Any]) -> Any:
    """A dictionary, list or tuple of the same type, with each item changed."""
    if isinstance(container, defaultdict):
        return defaultdict(container.default_factory, with_items(dict(container), change))
    if isinstance(container, (dict, UserDict)):
        return type(container)({name: change(item) for name, item in container.items()})
    return getattr(container, "_make", type(container))([change(item) for item in container])
