"""Checks of the links: between the GPUs, and from RAM to each."""

from itertools import permutations

import torch

from ..placement import direct_copies
from ..placement.bus import RamNotLocked, measure_bus, save_bus
from .machine import gpu_count
from .outcome import Outcome, Status
from .privacy import first_line


COPY_SIZES = (*direct_copies.SIZES, 32 * 2**20)
LOCKING_CURE = "Free some RAM, or raise the limit on locked memory (`ulimit -l`, or Docker's `--ulimit memlock=-1`)."


def check_copies() -> Outcome:
    """These are direct copies, since no model in this process has had them sent through the host."""
    pairs = list(permutations(range(gpu_count()), 2))
    corrupt = [f"{source} to {destination}" for source, destination in pairs if _is_corrupt(source, destination)]
    if not corrupt:
        return Outcome(Status.OK, f"All {len(pairs)} directions, with up to {max(COPY_SIZES) // 2**20} MiB.")
    which = "in every direction" if len(corrupt) == len(pairs) else f"from GPU {', '.join(corrupt)}"
    return Outcome(Status.WRONG, f"Direct copies arrive corrupted {which}.", direct_copies.CURE)


def check_bus() -> Outcome:
    """It saves the figures for the planner."""
    try:
        buses = [measure_bus(gpu) for gpu in range(gpu_count())]
    except RamNotLocked as error:
        return Outcome(Status.UNAVAILABLE, f"RAM could not be locked: {first_line(str(error))}.", LOCKING_CURE)
    pinned = ", ".join(f"{bus.pinned / 1e9:.1f}" for bus in buses)
    pageable = ", ".join(f"{bus.pageable / 1e9:.1f}" for bus in buses)
    detail = f"GB/s from RAM to each GPU: {pinned} pinned; {pageable} pageable."
    if all(save_bus(gpu, bus) for gpu, bus in enumerate(buses)):
        return Outcome(Status.OK, detail)
    return Outcome(Status.OK, f"{detail} They could not be saved for the planner.", "Make `HF_HOME` writable.")


def _is_corrupt(source: int, destination: int) -> bool:
    gpus = torch.device("cuda", source), torch.device("cuda", destination)
    return not all(direct_copies.arrives_intact(*gpus, size) for size in COPY_SIZES)
