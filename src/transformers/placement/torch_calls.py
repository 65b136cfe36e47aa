"""Reads the calls that a torch function mode or a wrapper sees."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


# These launch no kernel.
METADATA = {"__get__", "size", "dim", "numel", "is_floating_point", "stride", "is_contiguous", "__len__"}
# These return their tensor on a device that the call names.
MOVES = ("to", "cuda", "type_as")
# These write into their first argument, and may read from another device.
WRITES = ("copy_", "__setitem__")


def name_of(func: Callable[..., Any]) -> str:
    return getattr(func, "__name__", "")


def gpus_of_arguments(args: tuple, kwargs: dict[str, Any]) -> list[torch.device]:
    leaves = tree_leaves((args, kwargs))
    return [leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_cuda]


def requested_device(name: str, args: tuple, kwargs: dict[str, Any]) -> torch.device | None:
    """The device that a call asks for, if any. A GPU comes with its index."""
    requested = kwargs.get("device")
    if requested is None and name in MOVES:
        requested = _positional_device([*args[1:], kwargs.get("other")])
    if requested is None and name == "cuda":
        requested = "cuda"
    if requested is None:
        return None
    if isinstance(requested, int):
        return torch.device("cuda", requested)
    device = torch.device(requested)
    if device == torch.device("cuda"):
        return torch.device("cuda", torch.cuda.current_device())
    return device


def asks_only_for_device(name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether the call is `tensor.to(device)`, and so changes nothing if the tensor is there already."""
    if name != "to" or len(args) != 2:
        return False
    return not torch.is_tensor(args[1]) and kwargs.keys() <= {"non_blocking"}


def _positional_device(args: list[Any]) -> int | str | torch.device | None:
    for arg in args:
        if isinstance(arg, torch.Tensor):
            return arg.device
        if type(arg) in (int, str, torch.device):  # exactly, since a bool is an int too
            return arg
    return None
