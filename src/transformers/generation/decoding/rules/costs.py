"""What the parts of a round cost, in seconds: by a model of the two sides, or by the clock."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable

from ..types import RoundReport


# So many of the latest times are kept. The least of them counts, since noise only ever adds time.
KEPT_TIMES = 5


class Costs(ABC):
    # Whether the first rounds can change them
    are_learned = False

    @abstractmethod
    def of_pass(self, drafted: int) -> float:
        """The target's pass over so many drafted tokens. With overlap, all of the round but the draft's own time."""

    @abstractmethod
    def of_draft(self, drafted: int) -> float:
        """The draft model's work on so many tokens."""

    def longest_draft(self, most: int) -> int:
        """Up to which length the cost of a pass can be told, but no more than `most`."""
        return most

    def observe(self, report: RoundReport) -> None:  # noqa: B027
        """After each round."""


class ModelledCosts(Costs):
    def __init__(self, pass_seconds: Callable[[int], float], step_seconds: float) -> None:
        """`pass_seconds` takes the number of drafted tokens."""
        self._pass_seconds = pass_seconds
        self._step_seconds = step_seconds
        self._known: dict[int, float] = {}

    def of_pass(self, drafted: int) -> float:
        if drafted not in self._known:
            self._known[drafted] = self._pass_seconds(drafted)
        return self._known[drafted]

    def of_draft(self, drafted: int) -> float:
        return drafted * self._step_seconds


class MeasuredCosts(Costs):
    """
    The first passes of a length may load kernels, compile or record. So a time counts once there are `warm_after` of
    its kind. Until then the guess is a hopeful one, which gets that length tried.
    """

    are_learned = True

    def __init__(self, warm_after: int = 2, drafts_at_once: bool = False) -> None:
        self._warm_after = warm_after
        self._drafts_at_once = drafts_at_once
        self._passes: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=KEPT_TIMES))
        self._steps: deque[float] = deque(maxlen=KEPT_TIMES)
        self._known: dict[int, float] = {}
        self._has_read_the_prompt = False

    def of_pass(self, drafted: int) -> float:
        if not self._known:
            return 1.0
        below = max((length for length in self._known if length <= drafted), default=min(self._known))
        above = min((length for length in self._known if length >= drafted), default=below)
        if below == above:
            return self._known[below]
        slope = (self._known[above] - self._known[below]) / (above - below)
        return self._known[below] + slope * (drafted - below)

    def of_draft(self, drafted: int) -> float:
        if len(self._steps) < self._warm_after:
            return 0.0
        return min(self._steps) * (min(drafted, 1) if self._drafts_at_once else drafted)

    def longest_draft(self, most: int) -> int:
        """First a plain pass is timed. The cost is not linear in the length, which then grows from those seen."""
        if not self._has_read_the_prompt:
            return min(most, 3)
        if 0 not in self._known:
            return 0
        return min(most, 2 * max(self._known) + 3)

    def observe(self, report: RoundReport) -> None:
        if not self._has_read_the_prompt:
            self._has_read_the_prompt = True
            return
        if report.draft_steps:
            self._steps.append(report.draft_seconds / report.draft_steps)
        self._passes[report.fed].append(report.target_seconds)

        # A pass costs no more than a longer one.
        cheapest = float("inf")
        for length in sorted(self._passes, reverse=True):
            if len(self._passes[length]) >= self._warm_after:
                cheapest = min(cheapest, *self._passes[length])
                self._known[length] = cheapest
