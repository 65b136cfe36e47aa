"""What a call of `generate()` did, for `explain_placement`. Nothing here waits for a GPU."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from .refusals import No


class Counter(Protocol):
    """Running totals that a GPU may still be adding to."""

    def snapshot(self) -> list[Tensor]: ...


@dataclass(eq=False)
class CallRecord:
    # Not the model itself, which the record must not keep alive
    model_id: int
    input_shape: tuple[int, ...] = ()
    # Beams or returned sequences
    rows_per_prompt: int = 1
    prefill_chunk_size: int | None = None
    # The times that the loop has asked whether to go on
    loop_checks: int = 0
    replayed_steps: int = 0
    replayed_draft_steps: int = 0
    drafted: int = 0
    accepted: int = 0
    # Those that hooks have copied to a GPU
    copied_bytes: int = 0
    # Whether it was the model's plan that asked for replay, and not the user
    replay_is_planned: bool = False
    # By the name of each fast path that was asked for: why it did not run, or None if it did
    decisions: dict[str, No | None] = field(default_factory=dict)
    counts_at_start: dict[Counter, list[Tensor]] = field(default_factory=dict)
    counts_at_end: dict[Counter, list[Tensor]] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        """The first reads the prompt. With a draft, one gives several tokens."""
        return max(self.loop_checks - 1, 0)

    def count_replay(self, model: Any) -> None:
        if id(model) == self.model_id:
            self.replayed_steps += 1
        else:
            self.replayed_draft_steps += 1


_current: ContextVar[CallRecord | None] = ContextVar("call_record", default=None)
_last: "weakref.WeakKeyDictionary[Any, CallRecord]" = weakref.WeakKeyDictionary()


@contextmanager
def recording(model: Any) -> Iterator[None]:
    record = CallRecord(id(model))
    token = _current.set(record)
    try:
        yield
        record.counts_at_end = {counter: counter.snapshot() for counter in record.counts_at_start}
        _last[model] = record
    finally:
        _current.reset(token)


def running_call() -> CallRecord | None:
    return _current.get()


def current_record() -> CallRecord:
    """Outside a call, one that nobody reads."""
    return _current.get() or CallRecord(model_id=0)


def last_record(model: Any) -> CallRecord | None:
    """That of the latest call that ran to its end."""
    return _last.get(model)


def forget_calls(model: Any) -> None:
    _last.pop(model, None)


def count_step() -> None:
    """For each time that a loop asks whether to go on."""
    if record := _current.get():
        record.loop_checks += 1


def count_copied_bytes(size: int) -> None:
    if record := _current.get():
        record.copied_bytes += size


def follow(counter: Counter) -> None:
    """Before each use of it. The record gets what it counts from the first on."""
    record = _current.get()
    if record is not None and counter not in record.counts_at_start:
        record.counts_at_start[counter] = counter.snapshot()
