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
        if event == "line" and not _starts_a_cleanup(frame):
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


def _starts_a_cleanup(frame):
    """Python handles no signal between a block and its `__exit__` or `finally`."""
    before, line = (linecache.getline(frame.f_code.co_filename, frame.f_lineno - back).strip() for back in (1, 0))
    return line.startswith("with ") or before == "finally:"
