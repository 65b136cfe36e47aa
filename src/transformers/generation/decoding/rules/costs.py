"""What the parts of a round cost, in seconds: by a model of the two sides, or by the clock."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable

from ..types import RoundReport


# So many of the latest times are kept. The least of them counts, since noise only ever adds time.
KEPT_TIMES = 5
# A plain pass is timed after a round that gained nothing, and at the latest after so many rounds.
ROUNDS_BEFORE_A_PLAIN_PASS = 12
# Until more is known: the longest draft, and a step of the draft over a pass of the target
FIRST_LENGTH = 4
FIRST_STEP_SHARE = 0.2
# What a draft must read before it can start is taken to serve so many rounds.
ROUNDS_PER_READING = 16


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


class BatchCosts(Costs):
    """Those of a batch whose size changes. The more tokens a pass has, the more a drafted one adds to its time."""

    def __init__(
        self,
        plain_pass: Callable[[int], float],
        pass_with_drafts: Callable[[int], float],
        draft_pass: Callable[[int], float],
        unread_tokens: Callable[[], int],
    ) -> None:
        """The first three give the seconds for a number of tokens. `unread_tokens` are those that the draft lacks."""
        self._plain_pass = plain_pass
        self._pass_with_drafts = pass_with_drafts
        self._draft_pass = draft_pass
        self._unread_tokens = unread_tokens
        self.set_batch(rows=1, tokens=1)

    def set_batch(self, rows: int, tokens: int) -> None:
        """Of the `tokens` in the pass, `rows` are those of requests that can take a draft."""
        self._rows = rows
        self._tokens = tokens
        self._step_seconds = self._draft_pass(rows)
        reading = self._draft_pass(rows + self._unread_tokens()) - self._step_seconds
        self._reading_seconds = reading / ROUNDS_PER_READING

    def of_pass(self, drafted: int) -> float:
        if not drafted:
            return self._plain_pass(self._tokens)
        return self._pass_with_drafts(self._tokens + self._rows * drafted)

    def of_draft(self, drafted: int) -> float:
        return drafted * self._step_seconds + self._reading_seconds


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
        self._rounds = 0
        self._has_gained_nothing = False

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
        if self._known and len(self._steps) >= self._warm_after:
            step = min(self._steps)
        else:
            step = FIRST_STEP_SHARE * self.of_pass(0)
        return step * (min(drafted, 1) if self._drafts_at_once else drafted)

    def longest_draft(self, most: int) -> int:
        """The cost is not linear in the length, which therefore grows from those that were timed."""
        is_plain_pass_due = self._has_gained_nothing or self._rounds >= ROUNDS_BEFORE_A_PLAIN_PASS
        if is_plain_pass_due and 0 not in self._known:
            return 0
        return min(most, max(2 * max(self._known, default=0) + 1, FIRST_LENGTH))

    def observe(self, report: RoundReport) -> None:
        self._rounds += 1
        if report.draft_steps:
            self._steps.append(report.draft_seconds / report.draft_steps)
        if self._rounds == 1:  # its pass has read the prompt
            return
        self._has_gained_nothing |= not any(report.accepted)
        self._passes[report.fed].append(report.target_seconds)

        # A pass costs no more than a longer one.
        cheapest = float("inf")
        for length in sorted(self._passes, reverse=True):
            if len(self._passes[length]) >= self._warm_after:
                cheapest = min(cheapest, *self._passes[length])
                self._known[length] = cheapest
