"""What to tell the user about an entry of a device map that names nothing in the model."""

from collections.abc import Iterator

from .blocks import ancestry
from .patterns import is_pattern, outermost_matches
from .suggestions import listed, near_words


def explained(entries: list[str], names: list[str]) -> str:
    """A sentence for each of the first few `entries`. `names` are those of the model's modules and weights."""
    return listed((f"{entry!r} is not in the model: {_hint(entry, names)}" for entry in entries), " ")


def _hint(entry: str, names: list[str]) -> str:
    known = set(names)
    for candidate in _respellings(entry, names):
        if candidate in known or (is_pattern(candidate) and outermost_matches(candidate, names)):
            return f"did you mean {candidate!r}?"

    parent = next(ancestor for ancestor in ancestry(entry) if ancestor in known)
    children = [name.rpartition(".")[2] for name in names if name and name.rpartition(".")[0] == parent]
    owner = repr(parent) if parent else "its top level"
    if not children:
        return f"{owner} has no parts."
    if len(children) > 2 and all(child.isdecimal() for child in children):
        return f"{owner} has {children[0]!r} to {children[-1]!r}."
    return f"{owner} has {listed(map(repr, children), most=12)}."


def _respellings(entry: str, names: list[str]) -> Iterator[str]:
    """`entry` with one word mended, then with a module of the top level before it, then without its first words."""
    words = entry.split(".")
    last_words = {name.rpartition(".")[2] for name in names if name}
    vocabulary = [word for word in last_words if not word.isdecimal()]  # one index is no misspelling of another
    for position, word in enumerate(words):
        for near in near_words(word, vocabulary):
            yield ".".join([*words[:position], near, *words[position + 1 :]])
    for name in names:
        if name and "." not in name:
            yield f"{name}.{entry}"
    for position in range(1, len(words)):
        if words[position] and not is_pattern(words[position]):
            yield ".".join(words[position:])
