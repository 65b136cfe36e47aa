"""How many tokens to draft in a round, by upstream's fixed rules. `adaptive.py` has the default."""

import math
from abc import ABC, abstractmethod

from ..types import Quota, RoundReport


class Schedule(ABC):
    @abstractmethod
    def quota(self, lookup_chances: list[float]) -> Quota:
        """`lookup_chances` has, for each token that lookup could propose, the chance that it is accepted."""

    @abstractmethod
    def update(self, report: RoundReport) -> None:
        """After each round."""


class FixedSchedule(Schedule):
    """Lookup proposes all that it finds. Where it finds nothing, the model drafts `length` tokens."""

    def __init__(
        self, length: int, min_confidence: float = 0.0, is_heuristic: bool = False, fits_threshold: bool = False
    ) -> None:
        """
        Args:
            is_heuristic: Whether the length grows by 2 after a round with no rejection, and else shrinks by 1.
            fits_threshold: Whether `min_confidence` follows the confidences of accepted and rejected tokens.
        """
        self.length = length
        self._min_confidence = min_confidence
        self._is_heuristic = is_heuristic
        self._fits_threshold = fits_threshold
        # The confidence of each token that was checked, and whether it was accepted
        self._outcomes: list[tuple[float, bool]] = []

    def quota(self, lookup_chances: list[float]) -> Quota:
        if lookup_chances:
            return Quota(lookup_tokens=len(lookup_chances))
        return Quota(model_tokens=self.length, min_confidence=self._min_confidence)

    def update(self, report: RoundReport) -> None:
        if report.was_held or report.quota.lookup_tokens:
            return
        accepted = max(report.accepted)
        if self._is_heuristic:
            self.length = self.length + 2 if accepted == max(report.drafted) else max(self.length - 1, 1)
        if self._fits_threshold and report.confidences:
            checked = report.confidences[: accepted + 1]
            self._outcomes += [(confidence, index < accepted) for index, confidence in enumerate(checked)]
            self._min_confidence = best_threshold(self._outcomes) or self._min_confidence


def best_threshold(outcomes: list[tuple[float, bool]]) -> float | None:
    """
    The threshold with the least false-positive rate plus three times the false-negative rate, as upstream fits it
    where scikit-learn is installed. None with too little evidence.
    """
    accepted = sum(is_accepted for _, is_accepted in outcomes)
    rejected = len(outcomes) - accepted
    if len(outcomes) <= 5 or not accepted or not rejected:
        return None
    # The threshold falls from above all confidences, where every accepted token is a false negative.
    cost = 3.0
    costs = {math.inf: cost}
    for confidence, is_accepted in sorted(outcomes, reverse=True):
        cost += -3 / accepted if is_accepted else 1 / rejected
        costs[confidence] = cost
    return min(costs, key=costs.__getitem__)
