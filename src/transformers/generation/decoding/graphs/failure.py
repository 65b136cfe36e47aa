"""A capture that failed, so that the next calls do not pay for the same failure."""

from typing import NamedTuple

import torch

from ....placement.refusals import No
from .cache_layers import LayerLayout
from .fingerprint import Fingerprint


# The cause may be one that no fingerprint shows, such as another thread. So it is tried again after so many calls.
CALLS_BETWEEN_TRIES = 32
# After running out of memory it is tried again once a GPU has this many times the room.
MORE_ROOM = 1.5


class Attempt(NamedTuple):
    """The circumstances in which a call began to replay."""

    cache_layout: list[LayerLayout]
    room_per_token: list[float]  # on each GPU


class Failure:
    def __init__(self, no: No, model: Fingerprint, attempt: Attempt, lacked_memory: bool) -> None:
        self.no = no
        self._model = model
        self._attempt = attempt
        self._lacked_memory = lacked_memory
        self._calls_since = 0

    def would_recur(self, model: Fingerprint, attempt: Attempt) -> bool:
        """Whether `attempt` is bound to fail alike. It counts the calls, so ask once in each."""
        self._calls_since += 1
        if self._calls_since > CALLS_BETWEEN_TRIES:
            return False
        if model != self._model or attempt.cache_layout != self._attempt.cache_layout:
            return False
        if not self._lacked_memory:
            return True
        rooms = zip(attempt.room_per_token, self._attempt.room_per_token)
        return all(now <= MORE_ROOM * then for now, then in rooms)


def room_per_token(gpus: list[torch.device], capacity: int) -> list[float]:
    """The bytes that torch could still allocate on each GPU, for each token of a static cache."""
    rooms = []
    for gpu in gpus:
        cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
        free, _ = torch.cuda.mem_get_info(gpu)
        rooms.append((free + cached) / capacity)
    return rooms
