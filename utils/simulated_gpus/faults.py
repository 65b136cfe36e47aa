"""Faults of real machines. Each is switched on for a block, in all threads and in the processes that it spawns."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor


Event = Literal["copy", "lock", "capture", "replay", "expert_kernel"]


@dataclass
class Faults:
    corrupt_pairs: frozenset[tuple[int, int]] = frozenset()
    corrupt_from_bytes: int = 0
    unlockable_ram: bool = False
    wrong_pinned_reads: bool = False
    wrong_replays: bool = False
    failing_captures: bool = False
    wrong_expert_kernel: bool = False
    crash_at: Event | None = None
    hang_at: Event | None = None


active = Faults()


def corrupt_copies(*pairs: tuple[int, int], from_bytes: int = 0) -> AbstractContextManager[None]:
    """A direct copy of `from_bytes` or more arrives as zeros, also a gradient's. A pair is (source, destination)."""
    return _switched_on(corrupt_pairs=frozenset(pairs), corrupt_from_bytes=from_bytes)


def unlockable_ram() -> AbstractContextManager[None]:
    """The driver refuses to lock RAM."""
    return _switched_on(unlockable_ram=True)


def wrong_pinned_reads() -> AbstractContextManager[None]:
    """A GPU reads zeros from the locked RAM that it has mapped."""
    return _switched_on(wrong_pinned_reads=True)


def wrong_replays() -> AbstractContextManager[None]:
    """Each floating-point result of a replayed graph is too large by half."""
    return _switched_on(wrong_replays=True)


def failing_captures() -> AbstractContextManager[None]:
    """The capture of any graph that has a kernel raises as it ends."""
    return _switched_on(failing_captures=True)


def wrong_expert_kernel() -> AbstractContextManager[None]:
    """The kernel of the cache of experts copies the first row, whichever it is asked for."""
    return _switched_on(wrong_expert_kernel=True)


def crash_at(event: Event) -> AbstractContextManager[None]:
    """The process is killed at `event`, so only a child should meet it. A "copy" is one between two GPUs."""
    return _switched_on(crash_at=event)


def hang_at(event: Event) -> AbstractContextManager[None]:
    """The thread that meets `event` never returns."""
    return _switched_on(hang_at=event)


@contextmanager
def _switched_on(**settings: Any) -> Iterator[None]:
    before = {name: getattr(active, name) for name in settings}
    vars(active).update(settings)
    try:
        yield
    finally:
        vars(active).update(before)


def meet(event: Event) -> None:
    """The simulator calls this at each event."""
    if event == active.crash_at:
        os.kill(os.getpid(), signal.SIGKILL)
    if event == active.hang_at:
        threading.Event().wait()


def as_received(tensor: Tensor, source: int, destination: int) -> Tensor:
    """What arrives when `tensor` is copied between these places."""
    if source == destination or min(source, destination) < 0:
        return tensor
    meet("copy")
    pairs = active.corrupt_pairs
    if not pairs or tensor.nbytes < active.corrupt_from_bytes:
        return tensor
    return _Link.apply(tensor, (source, destination) in pairs, (destination, source) in pairs)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, loses_values: bool, loses_gradients: bool) -> Tensor:
        context.loses_gradients = loses_gradients
        return torch.zeros_like(tensor) if loses_values else tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.zeros_like(gradient) if context.loses_gradients else gradient, None, None
