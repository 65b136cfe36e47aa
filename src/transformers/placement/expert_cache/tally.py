"""Counts a model's hits and misses where its routing is known, so that a step waits for nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor


class Counts(NamedTuple):
    # An expert counts once in each pass of a layer that routes to it.
    needed: int
    missed: int
    fetched_bytes: int


class Tally:
    def __init__(self, gpu: torch.device) -> None:
        with torch.inference_mode(False):
            self._on_gpu = torch.zeros(len(Counts._fields), dtype=torch.long, device=gpu)
            self._on_host = torch.zeros(len(Counts._fields), dtype=torch.long, device="cpu")

    def add(self, needed_and_missed: Tensor, expert_size: int) -> None:
        totals = self._on_host if needed_and_missed.is_cpu else self._on_gpu
        totals[:2].add_(needed_and_missed)
        totals[2].add_(needed_and_missed[1], alpha=expert_size)

    def add_from_host(self, counts: Counts) -> None:
        self._on_host += torch.tensor(counts, device="cpu")

    def snapshot(self) -> list[Tensor]:
        return [self._on_gpu.clone(), self._on_host.clone()]

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """For trials that repeat a step, and so hit where it may have missed."""
        before = self._on_gpu.clone()
        try:
            yield
        finally:
            self._on_gpu.copy_(before)


def counts_between(start: list[Tensor], end: list[Tensor]) -> Counts:
    """For two snapshots. It waits for the GPU."""
    differences = [(later - earlier).tolist() for earlier, later in zip(start, end)]
    return Counts(*map(sum, zip(*differences)))
