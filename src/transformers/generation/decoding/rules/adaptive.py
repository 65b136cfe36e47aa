"""
The schedule that takes, in each round, the draft with the most expected tokens per second.

Its model:

- The draft model's tokens are accepted independently, with a chance a that drifts along the text. A round of k yields
  1 + a + ... + a^k tokens, and costs k steps of the draft and one pass of the target.
- a is the mean of a beta distribution. It starts at the prior, each checked token is one observation, and observations
  fade as the text grows. So during a pause a returns to the prior, and the draft is tried again.
- A draft that does not pay at the prior either is tried with one token, as often as a fixed share of the time allows.
- Lookup costs only the target's pass, and states its own chances.
"""

from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean

from ..types import Quota, RoundReport
from .costs import Costs
from .schedules import Schedule


# Before any evidence a is this, with the weight of so many observations.
PRIOR_ACCEPTANCE = 0.8
PRIOR_WEIGHT = 2
# After so many tokens of text, an observation has half its weight.
HALF_LIFE = 64
# The share of the time that tries may waste
TRYING_SHARE = 0.02


class AdaptiveSchedule(Schedule):
    def __init__(
        self, costs: Costs, lengths: Sequence[int], min_confidence: float = 0.0, overlaps: bool = False
    ) -> None:
        """
        Args:
            lengths: Those that the draft model may be asked for, in order and without 0.
            overlaps: Whether it drafts while the target verifies.
        """
        self._costs = costs
        self._lengths = lengths
        self._min_confidence = min_confidence
        self._overlaps = overlaps
        self._accepted = 0.0
        self._rejected = 0.0
        # The tokens since the model last drafted. None if it never has.
        self._pause: float | None = None

    @property
    def acceptance(self) -> float:
        return (self._accepted + PRIOR_ACCEPTANCE * PRIOR_WEIGHT) / (self._accepted + self._rejected + PRIOR_WEIGHT)

    def quota(self, lookup_chances: list[float]) -> Quota:
        model_speed, model_tokens = self._best_of_model(self.acceptance)
        lookup_speed, lookup_tokens = self._best_of_lookup(lookup_chances)
        if lookup_tokens and lookup_speed >= model_speed:
            return Quota(lookup_tokens=lookup_tokens)
        if not model_tokens and self._is_time_to_try():
            model_tokens = self._lengths[0]
        return Quota(model_tokens=model_tokens, min_confidence=self._min_confidence)

    def update(self, report: RoundReport) -> None:
        self._costs.observe(report)
        new_tokens = fmean(report.accepted) + 1
        fading = 0.5 ** (new_tokens / HALF_LIFE)
        self._accepted *= fading
        self._rejected *= fading
        if not report.was_drafted:
            if self._pause is not None:
                self._pause += new_tokens
            return

        self._pause = 0
        self._accepted += fmean(report.accepted)
        # With another tokenizer, a draft's steps may come to no token at all.
        rows = zip(report.accepted, report.drafted)
        self._rejected += fmean(accepted < max(drafted, 1) for accepted, drafted in rows)

    def _best_of_model(self, acceptance: float) -> tuple[float, int]:
        """The speed, and the length that has it. Of equals, the shortest."""
        best = (1 / self._costs.of_pass(0), 0)
        longest = self._costs.longest_draft(max(self._lengths, default=0))
        for length in self._lengths:
            if length <= longest and (speed := self._speed(length, acceptance)) > best[0]:
                best = (speed, length)
        return best

    def _speed(self, length: int, acceptance: float) -> float:
        target = self._costs.of_pass(length)
        draft = self._costs.of_draft(length)
        if not self._overlaps:
            return _geometric_sum(acceptance, length + 1) / (target + draft)
        # After a rejection, a pass checks only the first new token. These are the odds that it checks a whole draft.
        odds = acceptance / max(1 - acceptance**length, 1e-9)
        tokens = (1 + odds * _geometric_sum(acceptance, length)) / (1 + odds)
        return tokens / max(target, draft)

    def _best_of_lookup(self, chances: list[float]) -> tuple[float, int]:
        best = (1 / self._costs.of_pass(0), 0)
        longest = self._costs.longest_draft(len(chances))
        for length, accepted in enumerate(accumulate(chances[:longest]), start=1):
            if (speed := (1 + accepted) / self._costs.of_pass(length)) > best[0]:
                best = (speed, length)
        return best

    def _is_time_to_try(self) -> bool:
        if not self._lengths or not self._costs.longest_draft(1):
            return False
        if self._pause is None:
            return True
        if not self._costs.are_learned and not self._best_of_model(acceptance=1.0)[1]:  # it can never pay
            return False
        plain = self._costs.of_pass(0)
        waste = 1 / self._speed(self._lengths[0], acceptance=0.0) - plain
        return self._pause * plain * TRYING_SHARE >= waste


def _geometric_sum(ratio: float, terms: int) -> float:
    return terms if ratio == 1 else (1 - ratio**terms) / (1 - ratio)
