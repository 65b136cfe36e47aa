"""Collects the tokens of one answer, and tells when it is over."""

from collections.abc import Sequence
from typing import Any

from ..characters import MAX_TOKENS_PER_CHARACTER, last_tokens
from ..jobs import Answer, DraftCounts, Job, Token


# So that the first character of a stop string is decoded with what comes before it
EXTRA_TOKENS = 4


class AnswerWriter:
    def __init__(self, job: Job, tokenizer: Any) -> None:
        self.tokens: list[Token] = []
        self.has_stopped = False
        self._job = job
        self._tokenizer = tokenizer
        # A token has at least one byte.
        self._stop_window = max((len(stop.encode()) for stop in job.stops), default=0) + EXTRA_TOKENS

    def add(self, tokens: Sequence[Token]) -> list[Token]:
        """Returns those that it has kept: none after the one that completes a stop string."""
        length_before = len(self.tokens)
        for token in tokens:
            if self.has_stopped:
                break
            self.tokens.append(token)
            self.has_stopped = self._has_stop_string()
        return self.tokens[length_before:]

    def answer(self, cached_tokens: int, draft: DraftCounts | None) -> Answer:
        has_ended = self.has_stopped or (bool(self.tokens) and self.tokens[-1].id in self._job.eos_tokens)
        return Answer(self.tokens, not has_ended, cached_tokens, draft)

    def _has_stop_string(self) -> bool:
        """It may also be a special token, whose text an answer never shows."""
        if not self._job.stops:
            return False
        ids = [token.id for token in self.tokens[-self._stop_window - MAX_TOKENS_PER_CHARACTER :]]
        latest = self._tokenizer.decode(last_tokens(self._tokenizer, ids, self._stop_window))
        return any(stop in latest for stop in self._job.stops)
