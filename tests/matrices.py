"""Matrices of test cases: whole, or under `PAIRWISE=1`, which `make test` sets, covered in pairs."""

import os
from itertools import combinations, product


IS_PAIRWISE = os.environ.get("PAIRWISE") == "1"


def matrix(*axes):
    """The cases to run, as tuples with a value from each axis."""
    return pairwise(*axes) if IS_PAIRWISE else list(product(*axes))


def costly_matrix(first, second):
    """For two axes, whose pairs are the whole product, where a case takes a second or so. Each value still occurs."""
    first, second = list(first), list(second)
    if not IS_PAIRWISE:
        return list(product(first, second))
    count = max(len(first), len(second))
    return [(first[index % len(first)], second[index % len(second)]) for index in range(count)]


def pairwise(*axes):
    """Few cases in which any two values from two axes still meet. Each next one has the most pairs that have not."""
    axes = [list(axis) for axis in axes]
    rows = product(*(range(len(axis)) for axis in axes))
    pairs_of = {row: set(combinations(enumerate(row), 2)) for row in rows}
    unmet = set().union(*pairs_of.values())
    chosen = []
    while unmet:
        chosen.append(max(pairs_of, key=lambda row: len(pairs_of[row] & unmet)))
        unmet -= pairs_of[chosen[-1]]
    return [tuple(axis[index] for axis, index in zip(axes, row)) for row in sorted(chosen)]
