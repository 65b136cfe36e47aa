"""Lets threads, streams and graphs share one model's cache: a slot must not be refilled while another reads it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..call_record import follow
from .tally import Tally


class Turns:
    def __init__(self, gpu: torch.device) -> None:
        self.gpu = gpu
        self.tally = Tally(gpu)
        self._lock = threading.RLock()
        self._last_stream: torch.cuda.Stream | None = None
        self._replaying_thread: int | None = None

    def __reduce__(self) -> tuple[type["Turns"], tuple[torch.device]]:
        return Turns, (self.gpu,)

    @property
    def is_in_replayed_step(self) -> bool:
        return self._replaying_thread == threading.get_ident()

    @contextmanager
    def take(self) -> Iterator[None]:
        """The work that is queued in here runs after that of all earlier turns."""
        with self._lock:
            if not self.is_in_replayed_step:  # whose capture has a stream of its own
                stream = torch.cuda.current_stream(self.gpu)
                if self._last_stream is not None and self._last_stream != stream:
                    stream.wait_stream(self._last_stream)
                self._last_stream = stream
                follow(self.tally)
            yield

    @contextmanager
    def take_for_replayed_step(self) -> Iterator[None]:
        """A graph takes no turn for each layer, so its step takes one for all."""
        with self.take():
            outer = self._replaying_thread
            try:
                self._replaying_thread = threading.get_ident()
                yield
            finally:
                self._replaying_thread = outer
