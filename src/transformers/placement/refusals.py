"""Why a fast path is off, and what the user can do about it."""

from dataclasses import dataclass


NO_CURE_NEEDED = "Nothing needs to change"
PLAN_IT = 'Call `model.set_device_map("planned")`'
ASK_THE_DOCTOR = "Run `transformers doctor`, which tells whether this machine is at fault"


@dataclass(frozen=True)
class No:
    """`reason` is a clause in lower case, and `cure` a sentence. Neither ends with a full stop."""

    reason: str
    cure: str

    def __str__(self) -> str:
        return f"{self.reason}. {self.cure}."


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
