"""Finds and moves the tensors in the arguments or the result of a call, however they are nested."""

from collections import UserDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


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


def moved(value: Any, device: torch.device) -> Any:
    """`value` itself, unless a tensor in it has to move."""
    if all(source == device for source in devices_in([value])):
        return value
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, (dict, UserDict)):
        return type(value)({name: moved(item, device) for name, item in value.items()})
    return getattr(value, "_make", type(value))([moved(item, device) for item in value])
