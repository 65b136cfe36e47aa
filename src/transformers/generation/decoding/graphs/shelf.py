"""What a model keeps from call to call: one mirror and its graphs. They are freed with the model."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from ....placement.offload.watching import unnoticed
from .failure import Failure
from .mirror import Loan, Mirror, has_keys
from .recording import Recording


MAX_GRAPHS = 12
# Attention reads all of a mirror, so one is built for so many more tokens, and replaced when they are used up.
HORIZON, SLACK = 512, 64
# A mirror that is more than this many times too long is replaced by a shorter one.
MAX_WASTE = 8

_shelves: "weakref.WeakKeyDictionary[Any, dict[str, Shelf]]" = weakref.WeakKeyDictionary()
_creating = threading.Lock()


def shelf_of(model: Any, role: str) -> "Shelf":
    with _creating:
        return _shelves.setdefault(model, {}).setdefault(role, Shelf())


def rounded(length: int) -> int:
    """Strictly up, by at most a quarter once it is large, so that calls of similar lengths share graphs."""
    unit = max(SLACK, 2 ** (length.bit_length() - 3))
    return (length // unit + 1) * unit


def capacity_for(end: int, last: int, limit: int) -> int:
    """For a step that ends at column `end`, in a call that ends at `last`, of a model with `limit` positions."""
    return min(rounded(max(min(last, end + max(HORIZON, end // 2)), end) + SLACK), limit)


def _layout(loan: Loan, cross_length: int) -> Any:
    cross_sizes = [layer.keys.shape[2] for layer in loan.cross_layers if has_keys(layer) and not cross_length]
    return loan.layout(), cross_sizes


class Shelf:
    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self.failure: Failure | None = None
        self.clear()

    def clear(self) -> None:
        self.mirror: Any = None
        self._layout: Any = None
        self.recordings: dict[Any, Recording] = {}
        self.buffers: Any = weakref.WeakValueDictionary()

    def watch(self, weights: Iterable[torch.Tensor]) -> None:
        """A weight that leaves its GPU must not leave the graphs there."""
        this = weakref.ref(self)

        def forget(_: Any) -> None:
            if (shelf := this()) is not None and not shelf.in_use.locked():
                shelf.clear()

        with unnoticed():
            self._watch = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]

    def fits(self, loan: Loan, end: int, capacity: int, cross_length: int) -> bool:
        """
        Whether the mirror serves a step that ends at column `end`, for which a new one would have `capacity`.
        `cross_length` is the encoder's, if it may be padded.
        """
        if _layout(loan, cross_length) != self._layout or not end <= self.mirror.capacity <= MAX_WASTE * capacity:
            return False
        return not cross_length or cross_length < self.mirror.cross_length <= MAX_WASTE * rounded(cross_length)

    def build(self, loan: Loan, capacity: int, cross_length: int) -> None:
        """Replaces the mirror, and with it all graphs."""
        self.clear()
        with torch.inference_mode(False), torch.no_grad():
            self.mirror = Mirror(loan, capacity, cross_length and rounded(cross_length + SLACK // 2))
        self._layout = _layout(loan, cross_length)

    def drop_untrusted(self) -> None:
        self.recordings = {key: recording for key, recording in self.recordings.items() if recording.is_trusted}

    def add(self, key: Any, recording: Recording) -> None:
        self.recordings[key] = recording
        if len(self.recordings) > MAX_GRAPHS:
            del self.recordings[next(iter(self.recordings))]
