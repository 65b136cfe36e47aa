"""Lets two threads take turns with one model. A graph that one captures must not meet the passes of the other."""

import functools
import threading
from collections.abc import Callable
from typing import Any


class Turns:
    """A lock that goes to the thread which waits, and not back to the one that has just released it."""

    def __init__(self) -> None:
        self._model = threading.Lock()
        self._next_in_line = threading.Lock()

    def __enter__(self) -> None:
        with self._next_in_line:
            self._model.acquire()

    def __exit__(self, *error: object) -> None:
        self._model.release()

    def give_way(self) -> None:
        """For the thread whose turn it is."""
        self.__exit__()
        self.__enter__()

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def in_turn(*args: Any) -> Any:
            with self:
                return function(*args)

        return in_turn
