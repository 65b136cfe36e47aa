"""Sizes in bytes, as people write and read them."""

import re
from typing import Any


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


def exact_size(size: int) -> str:
    """The shortest text that `parse_size` reads as just so many bytes."""
    units = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "B": 1}
    return min((f"{size // unit}{name}" for name, unit in units.items() if size % unit == 0), key=len)
