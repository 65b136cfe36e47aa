"""
Gives the driver back the GPU memory that a move has freed.

Loading puts a GPU's weights into one segment of torch's allocator, and torch returns only segments that are empty. So
the weights that stay wait in RAM while theirs is returned, and come back into one of their own size.
"""

from collections import Counter
from contextlib import suppress

import torch

from ..utils import logging
from .captures import capture_lock
from .offload import pinned
from .ram import usable_ram
from .relocation import CPU, Weight


logger = logging.get_logger(__name__)

# Weights do not cross the bus twice to return less than this share of their size.
MIN_GAIN = 0.05
# Rounding and other tensors strand some bytes in any process.
MIN_BYTES_TO_WARN = 2**28


def return_freed_memory(weights: list[Weight]) -> None:
    """For the end of a move, which brings the weights back after an error."""
    for gpu in dict.fromkeys(weight.origin for weight in weights):
        if isinstance(gpu, torch.device) and gpu.type == "cuda":
            _return_memory_of(gpu, weights)


def _return_memory_of(gpu: torch.device, weights: list[Weight]) -> None:
    staying = [weight for weight in weights if weight.tensor.device == gpu and not pinned.is_pinned(weight.tensor)]
    size = sum(weight.size for weight in staying)
    freed = sum(weight.size for weight in weights if weight.origin == gpu) - size
    if freed <= 0:
        return
    stranded = min(_stranded_bytes(gpu), freed)
    if staying and stranded > MIN_GAIN * size:
        if size <= usable_ram():
            _compact(gpu, _with_own_memory(staying))
            stranded = min(_stranded_bytes(gpu), freed)
            reason = "other tensors lie among the weights"
        else:
            reason = "RAM has no room for the weights that stay while they are packed"
        if stranded > max(MIN_GAIN * size, MIN_BYTES_TO_WARN):
            logger.warning(
                f"Of the memory that the move freed on {gpu}, {stranded / 2**20:,.0f} MiB can be used by this process "
                f"alone: {reason}. With `PYTORCH_ALLOC_CONF=expandable_segments:True`, torch can return all of it."
            )


def _stranded_bytes(gpu: torch.device) -> int:
    """Returns to the driver what torch can, and counts the unused bytes that it cannot."""
    with capture_lock():
        torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def _compact(gpu: torch.device, weights: list[Weight]) -> None:
    for weight in weights:
        weight.send(CPU)
    # The new segment is taken at once, before another process can. It may not fit beside an old one that other
    # tensors keep, and the weights then go back into that.
    with capture_lock(), suppress(torch.OutOfMemoryError):
        torch.cuda.empty_cache()
        torch.empty(sum(weight.size for weight in weights), dtype=torch.uint8, device=gpu)
    for weight in weights:
        weight.send(gpu)


def _with_own_memory(weights: list[Weight]) -> list[Weight]:
    """A trip through RAM would part weights that are views of one storage."""
    storages = [weight.tensor.untyped_storage() for weight in weights]
    users = Counter(map(id, storages))
    return [weight for weight, storage in zip(weights, storages) if users[id(storage)] == 1]
