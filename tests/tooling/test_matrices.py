from itertools import combinations, product

import pytest

from .. import matrices


@pytest.mark.parametrize("sizes", [(2, 2), (3, 2, 2), (7, 3, 4, 2), (1, 5, 3)])
def test_any_two_values_meet(sizes):
    axes = [[{"value": value} for value in range(size)] for size in sizes]
    cases = matrices.pairwise(*axes)
    for first, second in combinations(range(len(axes)), 2):
        met = [(case[first], case[second]) for case in cases]
        assert all(pair in met for pair in product(axes[first], axes[second]))


def test_only_make_test_leaves_cases_out(monkeypatch):
    axes = ["abc", "def", "ghi"]
    monkeypatch.setattr(matrices, "IS_PAIRWISE", False)
    assert matrices.matrix(*axes) == list(product(*axes))
    monkeypatch.setattr(matrices, "IS_PAIRWISE", True)
    assert len(matrices.matrix(*axes)) < 14


def test_a_costly_matrix_keeps_each_value(monkeypatch):
    monkeypatch.setattr(matrices, "IS_PAIRWISE", True)
    assert matrices.costly_matrix("abc", "de") == [("a", "d"), ("b", "e"), ("c", "d")]
    monkeypatch.setattr(matrices, "IS_PAIRWISE", False)
    assert matrices.costly_matrix("abc", "de") == list(product("abc", "de"))
