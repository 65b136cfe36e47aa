"""A capture that failed, so that the next calls do not pay for the same failure."""

from typing import Any

import torch

from .fingerprint import Fingerprint


# The cause may be one that no fingerprint shows, such as another thread. So it is tried again after so many calls.
CALLS_BETWEEN_TRIES = 32
# After running out of memory it is tried again once a GPU has this many times the room.
MORE_ROOM = 1.5


class Failure:
    def __init__(self, reason: str, model: Fingerprint, cache_layout: Any, rooms: list[float] | None) -> None:
        """`rooms` is from `room_per_token`, if it was memory that ran out."""
        self.reason = reason
        self._model = model
        self._cache_layout = cache_layout
        self._rooms = rooms
        self._calls = 0

    def would_recur(self, model: Fingerprint, cache_layout: Any, rooms: list[float]) -> bool:
        """Asked once in each call."""
        self._calls += 1
        if self._calls > CALLS_BETWEEN_TRIES or model != self._model or cache_layout != self._cache_layout:
            return False
        return self._rooms is None or all(now <= MORE_ROOM * then for now, then in zip(rooms, self._rooms))


def room_per_token(gpus: list[torch.device], capacity: int) -> list[float]:
    """The bytes that torch could still allocate on each GPU, for each token of a static cache."""
    rooms = []
    for gpu in gpus:
        cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
        rooms.append((torch.cuda.mem_get_info(gpu)[0] + cached) / capacity)
    return rooms
