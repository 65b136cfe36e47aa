"""What a check has found."""

from enum import Enum
from typing import NamedTuple


REPORT_IT = "Report it, with this table."


class Status(Enum):
    OK = "ok"
    # The machine has nothing to try it on.
    SKIPPED = "skipped"
    # The path stepped aside. Results are right, and slower.
    UNAVAILABLE = "unavailable"
    WRONG = "wrong"
    # It raised an error, or its process died.
    CRASHED = "crashed"
    HUNG = "hung"

    @property
    def is_failure(self) -> bool:
        return self in (Status.WRONG, Status.CRASHED, Status.HUNG)


class Outcome(NamedTuple):
    status: Status
    detail: str
    # What the user can do about it
    cure: str = ""
