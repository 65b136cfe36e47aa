"""Devices and sizes, as people write them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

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


def gpus_in(budgets: Mapping[Place, int]) -> list[Place]:
    return [device for device, size in budgets.items() if device not in ("cpu", "disk") and size > 0]


def budgets_from(max_memory: Mapping[Any, Any] | str | None, loaded: Sequence[Any] = ()) -> dict[Place, int]:
    """`max_memory` may also be text such as "0=24GiB,cpu=64GiB". Without it, `loaded` models count as free memory."""
    if max_memory is None:
        free = free_memory([weight for model in loaded for weight in weights_of(model)])
        for cache in (cache for model in loaded for cache in caches_in(model).values()):
            free[cache.turns.gpu.index] += cache.held_bytes
        return {canonical(device): _less_margin(device, size) for device, size in free.items()}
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
