"""Measures how fast data goes from RAM to a GPU, and keeps the figures for the planner."""

import json
import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub.constants import HF_HOME

from .captures import synchronize
from .offload.pages import Pages


FILE = Path(HF_HOME) / "anydevice" / "bus.json"
# Large enough that the start of a copy does not count
SIZE = 64 * 2**20
REPEATS = 5


class Bus(NamedTuple):
    """In bytes a second, from locked RAM and from ordinary RAM."""

    pinned: float
    pageable: float


class RamNotLocked(RuntimeError):
    """Its text is the reason."""


def measure_bus(gpu: int) -> Bus:
    """The figures are true only while nothing else uses the bus."""
    device = torch.device("cuda", gpu)
    destination = torch.empty(SIZE, dtype=torch.uint8, device=device)
    try:
        pages = Pages(SIZE, device)
    except (RuntimeError, OSError) as error:
        raise RamNotLocked(str(error)) from error
    pageable = torch.empty(SIZE, dtype=torch.uint8, device="cpu")
    return Bus(_speed(pages.host, destination), _speed(pageable, destination))


def saved_bus(gpu: int) -> Bus | None:
    """What `transformers doctor` has measured for this very GPU, if this machine has it."""
    if not 0 <= gpu < torch.cuda.device_count() or not (saved := _read()):
        return None
    entry = saved.get(_identity(gpu))
    if not isinstance(entry, dict) or not all(_is_a_speed(entry.get(name)) for name in Bus._fields):
        return None
    return Bus(entry["pinned"], entry["pageable"])


def save_bus(gpu: int, bus: Bus) -> bool:
    """Returns whether the file could be written. It keeps the other GPUs, since machines may share it."""
    saved = _read() | {_identity(gpu): bus._asdict()}
    unfinished = FILE.with_suffix(f".{os.getpid()}.tmp")
    try:
        FILE.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_text(json.dumps(saved, indent=2), encoding="utf-8")
        unfinished.replace(FILE)
    except OSError:
        with suppress(OSError):
            unfinished.unlink()
        return False
    return True


def _speed(source: torch.Tensor, destination: torch.Tensor) -> float:
    """That of the fastest copy."""
    source.fill_(1)  # pages that were never written would all be one page of zeros
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        destination.copy_(source)
        synchronize(destination.device)
        seconds.append(time.perf_counter() - start)
    return source.nbytes / min(seconds)


def _identity(gpu: int) -> str:
    """The card's index would change with `CUDA_VISIBLE_DEVICES`."""
    card = torch.cuda.get_device_properties(gpu)
    return f"{card.name}, {card.uuid}"


def _read() -> dict[str, object]:
    """A missing or damaged file counts as empty."""
    try:
        saved = json.loads(FILE.read_bytes())
    except (OSError, ValueError):
        return {}
    return saved if isinstance(saved, dict) else {}


def _is_a_speed(value: object) -> bool:
    return isinstance(value, (int, float)) and 1 < value < math.inf
