"""The figures that a call with a draft reports, as `draft_stats` of its output."""

from dataclasses import dataclass


@dataclass
class DraftStats:
    """
    Attributes:
        drafted: The drafted tokens that the target checked, over all rows.
        accepted: Those of them that were accepted.
        rounds: The passes of the target.
        draft_seconds: The host's time in drafting. A GPU may finish later, which counts for whoever waits for it.
        target_seconds: The host's time in the target's passes and in verification.
    """

    drafted: int = 0
    accepted: int = 0
    rounds: int = 0
    draft_seconds: float = 0.0
    target_seconds: float = 0.0

    def count_round(self, drafted: list[int], accepted: list[int], target_seconds: float) -> None:
        self.drafted += sum(drafted)
        self.accepted += sum(accepted)
        self.rounds += 1
        self.target_seconds += target_seconds
