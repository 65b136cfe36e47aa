"""How many tokens a static cache gets room for."""

# Attention reads all of a static cache, so one is built for so many more tokens, and replaced when they are used up.
HORIZON = 512
SLACK = 64
# A static cache that is more than this many times too long is replaced by a shorter one.
MAX_WASTE = 8


def rounded(length: int) -> int:
    """Rounds strictly up, by at most a quarter once it is large, so that calls of similar lengths share graphs."""
    unit = max(SLACK, 2 ** (length.bit_length() - 3))
    return (length // unit + 1) * unit


def capacity_for(step_end: int, call_end: int, max_positions: int) -> int:
    """The capacity for a step that ends at column `step_end`, in a call that ends at `call_end` at the latest."""
    horizon_end = step_end + max(HORIZON, step_end // 2)
    needed = max(min(call_end, horizon_end), step_end)
    return min(rounded(needed + SLACK), max_positions)


def cross_capacity_for(encoder_length: int) -> int:
    """The room for an encoder's keys that may be padded."""
    return rounded(encoder_length + SLACK // 2)
