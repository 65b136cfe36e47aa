"""Checks that direct copies between GPUs arrive. Some boards corrupt them, and raise no error."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import nn

from ..utils import logging
from . import host_route
from .captures import capture_lock
from .host_route import Pair
from .places import Place, canonical


logger = logging.get_logger(__name__)

# In bytes. A driver may take another way for a small copy than for a large one.
SIZES = (64, 2**20)
CURE = "Turn off the IOMMU and PCIe ACS in the BIOS, or boot Linux with `iommu=pt`, and update the GPU's driver."

_sound: set[Pair] = set()


def check_pairs(devices: Iterable[object]) -> None:
    """Tries each pair of GPUs among `devices`, once in a process. If one fails, its copies go through the host."""
    gpus = {device.index for device in devices if isinstance(device, torch.device) and device.type == "cuda"}
    if len(gpus) < 2 or not _untried(gpus) or torch.cuda.is_current_stream_capturing():
        return
    with capture_lock():
        has_warned = bool(host_route.pairs)
        for pair in _untried(gpus):
            with suppress(torch.OutOfMemoryError):  # the pair stays untried
                if _is_sound(pair):
                    _sound.add(pair)
                else:
                    host_route.add(pair)
        if host_route.pairs and not has_warned:
            _warn_of(min(host_route.pairs))


def check_inputs_in(hook: Any) -> None:
    """For the hook on a model's root, which brings inputs from any GPU and sends the results back there."""
    if hook is not None and "pre_forward" not in vars(hook):
        hook.pre_forward = partial(_checking_pre_forward, hook)


def _checking_pre_forward(hook: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        sources = [value.device for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        places = (vars(module).get("hf_device_map") or {"": hook.execution_device}).values()
        check_pairs([*sources, *gpus_among(map(canonical, set(places)))])
    return type(hook).pre_forward(hook, module, *args, **kwargs)


def gpus_among(places: Iterable[Place]) -> list[torch.device]:
    """A number in a map may also stand for an accelerator of another kind, which is left out."""
    return [torch.device("cuda", place) for place in places if isinstance(place, int) and torch.cuda.is_available()]


def arrives_intact(source: torch.device, destination: torch.device, size: int) -> bool:
    """Copies `size` known bytes, and compares them on the host."""
    known = torch.arange(1, size // 4 + 1, dtype=torch.int32, device="cpu")
    # Without zeros, a copy that did nothing could find the right bytes left from an earlier trial.
    received = torch.zeros_like(known, device=destination)
    received.copy_(known.to(source))
    return torch.equal(received.cpu(), known)


def _warn_of(pair: Pair) -> None:
    logger.warning(
        f"Direct copies between cuda:{pair[0]} and cuda:{pair[1]} arrive corrupted. They now go through the host, "
        f"which is slower, as do those of any other such pair. {CURE} `transformers doctor` checks all pairs."
    )


def _untried(gpus: set[int]) -> list[Pair]:
    return [pair for pair in combinations(sorted(gpus), 2) if pair not in _sound and pair not in host_route.pairs]


def _is_sound(pair: Pair) -> bool:
    first, second = (torch.device("cuda", index) for index in pair)
    return all(arrives_intact(first, second, size) and arrives_intact(second, first, size) for size in SIZES)
