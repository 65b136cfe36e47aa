"""Devices and sizes, as people write them."""

import gc
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..placement.choices import Choices, planned_models
from ..placement.expert_cache.attachment import caches_in
from ..placement.places import Place, canonical, parse_device
from ..placement.relocation import weights_of
from ..placement.sizes import parse_size
from ..placement.targets import free_memory


# The share of free memory that is left to the runtime and to fragmentation, when no `max_memory` is given.
MARGIN = 0.1


def label(device: Place) -> str:
    if isinstance(device, int):
        return f"GPU {device}"
    return "CPU" if device == "cpu" else device


def are_here(budgets: Mapping[Place, int]) -> bool:
    """A GPU that this machine lacks, or a budget that is larger than its GPU, describes another machine."""
    return all(
        isinstance(gpu, int)
        and gpu < torch.cuda.device_count()
        and budgets[gpu] <= torch.cuda.get_device_properties(gpu).total_memory
        for gpu in gpus_in(budgets)
    )


def gpus_in(budgets: Mapping[Place, int]) -> list[Place]:
    return [device for device, size in budgets.items() if device not in ("cpu", "disk") and size > 0]


def budgets_from(max_memory: Mapping[Any, Any] | str | None, loaded: Sequence[Any] = ()) -> dict[Place, int]:
    """`max_memory` may also be text such as "0=24GiB,cpu=64GiB". Without it, `loaded` models count as free memory."""
    if max_memory is None:
        return {device: _less_margin(device, size) for device, size in free_here(loaded).items()}
    if not isinstance(max_memory, (str, Mapping)):
        raise ValueError(f"`max_memory` must give a size for each device, like {{0: '24GiB'}}, but is {max_memory!r}.")
    budgets: dict[Place, int] = {}
    for name, size in _pairs(max_memory) if isinstance(max_memory, str) else max_memory.items():
        device = canonical(parse_device(name, "`max_memory`"))
        if device in budgets:
            raise ValueError(f"`max_memory` names {label(device)} twice.")
        budgets[device] = parse_size(size)
    if not budgets.keys() - {"disk"}:
        raise ValueError("`max_memory` has no device to compute on. Give it a GPU or the CPU.")
    return budgets


def free_here(loaded: Sequence[Any] = ()) -> dict[Place, int]:
    """What `loaded` models hold counts as free. What other planned models will need for their calls does not."""
    if planned_models().keys() - set(loaded):
        gc.collect()  # a deleted model that has hooks lives until then
    free = free_memory([weight for model in loaded for weight in weights_of(model)])
    for model in loaded:
        for gpu, size in held_by_expert_caches(model).items():
            free[gpu] += size
    free = {canonical(device): size for device, size in free.items()}

    parts_of_loaded = {module for model in loaded for module in model.modules()}
    for model, choices in planned_models().items():
        if model not in parts_of_loaded:
            for device, size in _still_to_be_taken(model, choices).items():
                if device in free:
                    free[device] = max(free[device] - size, 0)
    return free


def _still_to_be_taken(model: nn.Module, choices: Choices) -> Counter[Place]:
    sizes: Counter[Place] = Counter(choices.room)
    for gpu, held in held_by_expert_caches(model).items():
        sizes[gpu] += max((choices.expert_cache or 0) - held, 0)
    return sizes


def held_by_expert_caches(model: nn.Module) -> Counter[Place]:
    held: Counter[Place] = Counter()
    for cache in caches_in(model).values():
        held[cache.turns.gpu.index] += cache.held_bytes
    return held


def _less_margin(device: Place, free: int) -> int:
    if device == "cpu":  # upstream has taken the margin already
        return int(free)
    return int(free * (1 - MARGIN))


def _pairs(text: str) -> Iterable[tuple[str, str]]:
    if comma := re.search(r"=\s*(\d+,\d+\s*[a-z]+)\s*(,|$)", text, re.IGNORECASE):
        raise ValueError(f"{comma[1]!r} has a comma, which separates devices. Write a size like 1.5GiB or 1500MB.")
    for item in filter(str.strip, text.lstrip("\ufeff").split(",")):
        device, equals, size = item.partition("=")
        if not equals:
            raise ValueError(f"{item.strip()!r} in {text!r} is not DEVICE=SIZE. Write it like 0=24GiB,cpu=1.5GiB.")
        yield device, size
