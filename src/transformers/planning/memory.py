"""Devices and sizes, as people write them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..placement.places import Place, canonical, parse_device
from ..placement.relocation import weights_of
from ..placement.targets import free_memory


# The share of free memory that is left to the runtime and to fragmentation, when no `max_memory` is given.
MARGIN = 0.1


def label(device: Place) -> str:
    return f"GPU {device}" if isinstance(device, int) else "CPU" if device == "cpu" else device


def gpus_in(budgets: Mapping[Place, int]) -> list[Place]:
    return [device for device, size in budgets.items() if device not in ("cpu", "disk") and size > 0]


def parse_size(size: Any) -> int:
    """GB is 10^9 bytes and GiB is 2^30, in any case. A bare G is GB."""
    if isinstance(size, (int, float)) and not isinstance(size, bool) and 0 <= size < float("inf"):
        return int(size)
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?(b?)", str(size).strip().lower())
    if not match:
        raise ValueError(f"{size!r} is not a size. Write it like 24GiB or 500MB.")
    number, prefix, is_binary, has_b = match.groups()
    if not (prefix or has_b) and 0 < float(number) < 2**20:
        raise ValueError(f"{size!r} has no unit. Did you mean {number}GiB?")
    return int(float(number) * (1024 if is_binary else 1000) ** (" kmgt".index(prefix or " ")))


def format_size(size: float) -> str:
    power = next((power for power in (4, 3, 2, 1) if abs(size) >= 1024**power), 0)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size:.0f} B"


def budgets_from(max_memory: Mapping[Any, Any] | str | None, loaded: Iterable[Any] = ()) -> dict[Place, int]:
    """`max_memory` may also be text such as "0=24GiB,cpu=64GiB". Without it, `loaded` models count as free memory."""
    if max_memory is None:
        free = free_memory([weight for model in loaded for weight in weights_of(model)])
        # Upstream has taken the margin from the CPU's.
        return {canonical(device): int(size * (1 - MARGIN * (device != "cpu"))) for device, size in free.items()}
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


def _pairs(text: str) -> Iterable[tuple[str, str]]:
    if comma := re.search(r"=\s*(\d+,\d+\s*[a-z]+)\s*(,|$)", text, re.IGNORECASE):
        raise ValueError(f"{comma[1]!r} has a comma, which separates devices. Write a size like 1.5GiB or 1500MB.")
    for item in filter(str.strip, text.lstrip("\ufeff").split(",")):
        device, equals, size = item.partition("=")
        if not equals:
            raise ValueError(f"{item.strip()!r} in {text!r} is not DEVICE=SIZE. Write it like 0=24GiB,cpu=1.5GiB.")
        yield device, size
