"""Ctrl-C at a chosen line of the placement code."""

import linecache
import os
import sys
from contextlib import contextmanager

from transformers.placement import moves


WATCHED = (os.path.dirname(moves.__file__), os.path.join("accelerate", "hooks.py"))


class LineCount:
    lines = 0


@contextmanager
def interrupt_at(line):
    """Raises `KeyboardInterrupt` once, before the watched line of that number. With None it only counts them."""
    count = LineCount()

    def on_line(frame, event, _):
        # Before the last line of a `with`, an interrupt skips `__exit__`. That is Python's own gap.
        if event == "line" and not _is_with(frame):
            count.lines += 1
            if count.lines == line:
                raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        is_finalizer = frame.f_code.co_name in ("_remove", "_release", "_unlock_unused", "_forget")
        return on_line if any(part in frame.f_code.co_filename for part in WATCHED) and not is_finalizer else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield count
    finally:
        sys.settrace(previous)


def _is_with(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
