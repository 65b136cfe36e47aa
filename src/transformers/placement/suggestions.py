"""What an error says about a wrong name: the right spelling if one is near, and otherwise what is valid."""

import difflib
from collections.abc import Iterable
from itertools import islice


# Two swapped letters in a word of four are still this alike.
LEAST_LIKENESS = 0.75


def near_words(word: str, words: Iterable[str]) -> list[str]:
    """Those of `words` that `word` may be a misspelling of, the nearest first."""
    by_lower_case = {each.lower(): each for each in words}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, cutoff=LEAST_LIKENESS)
    return [by_lower_case[match] for match in matches]


def listed(items: Iterable[str], separator: str = ", ", most: int = 5) -> str:
    """The first few items as text. No more than one other is computed."""
    shown = list(islice(items, most + 1))
    if len(shown) > most:
        shown[most] = "(and more)"
    return separator.join(shown)
