"""`num_assistant_tokens_schedule="measured"`: the draft length that gives the most tokens per second."""

import math
from collections import defaultdict, deque
from statistics import median

from .draft import Proposal


# Before any evidence, a drafted token stands half of the time. The guess weighs as much as this many tokens.
PRIOR_TOKENS = 1.5
# How much of the evidence on acceptance is kept at each round, since text changes.
MEMORY = 0.9
# While drafting does not pay, it is tried again for this share of the time.
PROBE_SHARE = 0.015
# Drafting has to promise this much over plain decoding, as the estimates are noisy.
MIN_GAIN = 1.05
# What a block costs the target over a plain pass is at stake in each round, and counts this much more.
RISK = 0.6
# A draft that is sure of its first token goes on past its length, while all its tokens together are this likely.
SURE_TOKEN, SURE_RUN = 0.9, 0.5
# But only while its sure tokens stand this many times as often as they fall.
SURE_ODDS = 4


class MeasuredSchedule:
    def __init__(self, most: int, overlaps: bool) -> None:
        self.most, self.overlaps = most, overlaps
        self._accepted = self._rejected = 0.0
        self._trust: float | None = None
        self._pass_seconds: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=5))  # by draft length
        self._step_seconds: deque[float] = deque(maxlen=5)
        self._has_prefilled = False
        self._seconds_without_draft = 0.0

    def count(self) -> int:
        if not self._step_seconds:
            return min(1 if self._rejected > self._accepted else 2, self.most)
        if 0 not in self._pass_seconds:
            return 0
        # The target's cost is not linear in the length, so the length grows from those that were seen.
        longest = min(self.most, 2 * max(self._pass_seconds) + 1)
        best = max(range(longest + 1), key=self._tokens_per_second)
        if best or not self.most:
            return best
        probe_seconds = self._round_seconds(1) - self._round_seconds(0)
        return int(self._seconds_without_draft * PROBE_SHARE >= probe_seconds)

    def is_sure(self, confidences: list[float]) -> bool:
        """Whether a draft that has its length should go on. The average would miss an easy stretch of text."""
        is_trusted = self._trust is not None and self._trust > -0.5
        return is_trusted and bool(confidences) and confidences[0] >= SURE_TOKEN and math.prod(confidences) >= SURE_RUN

    def update(
        self, drafted: int, checked: Proposal, accepted: list[int], draft_seconds: float, pass_seconds: float
    ) -> None:
        """The draft made `drafted` tokens in this round. Of the `checked` ones, each row had its `accepted` ones."""
        if len(checked):
            self._accepted = MEMORY * self._accepted + sum(accepted) / len(accepted)
            self._rejected = MEMORY * self._rejected + sum(count < len(checked) for count in accepted) / len(accepted)
        if checked.confidences and len(accepted) == 1:
            sure, stood = [confidence >= SURE_TOKEN for confidence in checked.confidences], accepted[0]
            self._trust = MEMORY * (self._trust or 0) + sum(sure[:stood]) - SURE_ODDS * sum(sure[stood : stood + 1])
        # The first round also pays for the prompt, and one after a pause for the tokens that the draft missed.
        if self._has_prefilled:
            self._pass_seconds[drafted].append(pass_seconds)
            if drafted and not (self._seconds_without_draft and self._step_seconds):
                self._step_seconds.append(draft_seconds / drafted)
        self._has_prefilled = True
        self._seconds_without_draft = 0.0 if drafted else self._seconds_without_draft + pass_seconds

    def _tokens_per_second(self, count: int) -> float:
        if not count:
            return MIN_GAIN / self._round_seconds(0)
        rate = (self._accepted + PRIOR_TOKENS / 2) / (self._accepted + self._rejected + PRIOR_TOKENS)
        seconds = self._round_seconds(count) + RISK * max(self._block_seconds(count) - self._block_seconds(0), 0)
        if not self.overlaps:
            return (1 - rate ** (count + 1)) / (1 - rate) / seconds
        # After a rejection, a pass checks only the first new token. `ratio` is the odds that it checks a whole draft.
        ratio = rate / (1 - rate**count)
        return (1 + ratio * (1 - rate**count) / (1 - rate)) / (1 + ratio) / seconds

    def _round_seconds(self, count: int) -> float:
        target, draft = self._block_seconds(count), count * median(self._step_seconds)
        return max(target, draft) if self.overlaps else target + draft

    def _block_seconds(self, count: int) -> float:
        below = max(seen for seen in self._pass_seconds if seen <= count)
        above = min((seen for seen in self._pass_seconds if seen >= count), default=below)
        low, high = median(self._pass_seconds[below]), median(self._pass_seconds[above])
        return low if above == below else low + (high - low) * (count - below) / (above - below)
