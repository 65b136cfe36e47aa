"""
Keeps our captures of CUDA graphs apart from what would spoil them.

While any thread captures, in any mode, a wait for the whole GPU raises and ends that capture.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class _Thread(threading.local):
    has_lock = False


_lock = threading.Lock()
_thread = _Thread()
_chores: deque[Callable[[], None]] = deque()


@contextmanager
def capture_lock() -> Iterator[None]:
    """To be held for a capture, and for a wait for the whole GPU. A thread may nest it."""
    if _thread.has_lock:
        yield
        return
    try:
        with _lock:
            _thread.has_lock = True
            yield
    finally:
        _thread.has_lock = False
        _do_chores()


def synchronize(device: torch.device) -> None:
    """Waits for a capture in another thread to end, and then for all streams of `device`."""
    if device.type != "cpu":
        with capture_lock():
            torch.accelerator.synchronize(device)


def between_captures(chore: Callable[[], None]) -> None:
    """Runs `chore` now, or when the lock is next free: a finalizer can run inside a capture."""
    _chores.append(chore)
    _do_chores()


def _do_chores() -> None:
    while _chores and not _lock.locked():
        with _lock:  # Ctrl-C just after a bare `acquire` would leave it locked for good
            if _chores:  # another thread may have come first
                _chores.popleft()()
