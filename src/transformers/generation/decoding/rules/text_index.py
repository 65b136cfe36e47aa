"""Finds where the end of a growing text has occurred before, and how far such a match can be trusted."""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from operator import mul


ROOT = 0
# The prior on a match weighs as much as this many tokens.
PRIOR_TOKENS = 4


class TextIndex:
    """
    A suffix automaton (Blumer et al., 1985). A new token takes constant time on average, whatever the text's length.

    A state stands for the pieces of the text that end at the same places.
    """

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.tokens: list[int] = []
        # By state: where each token leads, the length of its longest piece, and where that first ends
        self._next: list[dict[int, int]] = [{}]
        self._length = [0]
        self._first_end = [0]
        # By state: the state of its longest suffix that also ends elsewhere
        self._suffix = [-1]
        self._whole_text = ROOT
        for token in tokens:
            self.append(token)

    @property
    def match_length(self) -> int:
        """The length of the longest end of the text that has occurred earlier."""
        return self._length[self._suffix[self._whole_text]] if self.tokens else 0

    def continuation(self, count: int) -> list[int]:
        """What followed that end the first time. If this reaches the present, the text is taken to repeat."""
        if not self.match_length:
            return []
        start = self._first_end[self._suffix[self._whole_text]]
        period = len(self.tokens) - start
        return [self.tokens[start + index % period] for index in range(count)]

    def append(self, token: int) -> None:
        self.tokens.append(token)
        new = self._add_state({}, len(self.tokens), len(self.tokens), ROOT)
        state = self._whole_text
        self._whole_text = new
        while state >= 0 and token not in self._next[state]:
            self._next[state][token] = new
            state = self._suffix[state]
        if state < 0:
            return

        known = self._next[state][token]
        if self._length[known] == self._length[state] + 1:
            self._suffix[new] = known
            return
        # The shorter pieces of `known` now end at one more place than its longer ones, and get a state of their own.
        shorter = self._add_state(
            dict(self._next[known]), self._length[state] + 1, self._first_end[known], self._suffix[known]
        )
        while state >= 0 and self._next[state].get(token) == known:
            self._next[state][token] = shorter
            state = self._suffix[state]
        self._suffix[known] = shorter
        self._suffix[new] = shorter

    def _add_state(self, transitions: dict[int, int], length: int, first_end: int, suffix: int) -> int:
        self._next.append(transitions)
        self._length.append(length)
        self._first_end.append(first_end)
        self._suffix.append(suffix)
        return len(self._next) - 1


class MatchRecord:
    """
    How often a match goes on for one more token, by its length.

    Before any evidence, one of m tokens does so with the chance m / (m + 3). Each new token is evidence, whether or
    not anything was proposed. Lengths with the same number of bits share theirs.
    """

    def __init__(self) -> None:
        self._seen: Counter[int] = Counter()
        self._went_on: Counter[int] = Counter()

    def note(self, match_length: int, went_on: bool) -> None:
        self._seen[match_length.bit_length()] += 1
        if went_on:
            self._went_on[match_length.bit_length()] += 1

    def chances(self, match_length: int, count: int) -> list[float]:
        """For each of the next `count` tokens, the chance that the match goes on through it."""
        return list(accumulate(map(self._chance, range(match_length, match_length + count)), mul))

    def _chance(self, match_length: int) -> float:
        prior = match_length / (match_length + 3)
        group = match_length.bit_length()
        return (self._went_on[group] + PRIOR_TOKENS * prior) / (self._seen[group] + PRIOR_TOKENS)
