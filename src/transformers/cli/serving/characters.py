"""
A token may be only a part of a character.

SentencePiece decodes a run of such tokens as a whole, so one broken character spoils all that stand next to it.
"""

from typing import Any


BROKEN = "\ufffd"
MAX_TOKENS_PER_CHARACTER = 4


def last_tokens(tokenizer: Any, ids: list[int], count: int) -> list[int]:
    """`count` of them, or the few more that it takes to begin with a whole character."""
    for extra in range(MAX_TOKENS_PER_CHARACTER):
        last = ids[-count - extra :]
        if not tokenizer.decode(last).startswith(BROKEN):
            return last
    return ids[-count:]


def without_broken_end(tokenizer: Any, ids: list[int]) -> list[int]:
    """Without the tokens of a last character that was cut short."""
    for missing in range(min(MAX_TOKENS_PER_CHARACTER, len(ids) + 1)):
        kept = ids[: len(ids) - missing]
        if not tokenizer.decode(last_tokens(tokenizer, kept, 1)).endswith(BROKEN):
            return kept
    return ids
