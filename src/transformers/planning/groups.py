"""The units that the planner places, and how much memory several of them take on one device."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .updates import step_room


@dataclass(eq=False)
class Group:
    """Entries of a map that go to one device: parts whose weights are tied, or the routed experts of a block."""

    names: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    size: int = 0
    held: int = 0  # the cache, or the activations of a training step
    working: int = 0
    early: int = 0
    # More working room, while its experts are not offloaded
    expert_copies: int = 0
    # The bytes of its weights that are trained, and of the largest of them
    trained: int = 0
    largest_trained: int = 0
    # The room to read its adapters from their file
    loading: int = 0
    # For experts, where they are unless offloaded
    block: "Group | None" = None

    def __add__(self, other: "Group") -> "Group":
        working = max(self.working + self.expert_copies, other.working + other.expert_copies)
        early = max(self.early, other.early)
        return Group(
            size=self.size + other.size,
            held=self.held + other.held,
            working=working,
            early=early,
            loading=self.loading + other.loading,
            trained=self.trained + other.trained,
            largest_trained=max(self.largest_trained, other.largest_trained),
        )

    @property
    def total(self) -> int:
        passes = self.held + self.working + self.expert_copies
        return self.size + max(passes, self.early, self.loading, step_room(self.trained, self.largest_trained))


class GroupSums:
    """
    A row of groups that tells how many of them fit on a device, without adding them up anew after each change.

    It is a segment tree: node `n` is the sum of nodes `2n` and `2n + 1`, and the groups are the leaves.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._count = len(groups)
        self._first_leaf = 1 << self._count.bit_length()
        self._nodes = [Group()] * (2 * self._first_leaf)
        self._nodes[self._first_leaf : self._first_leaf + self._count] = groups
        for node in reversed(range(1, self._first_leaf)):
            self._add_children(node)

    def __getitem__(self, index: int) -> Group:
        return self._nodes[self._first_leaf + index]

    def __setitem__(self, index: int, group: Group) -> None:
        node = self._first_leaf + index
        self._nodes[node] = group
        while node > 1:
            node //= 2
            self._add_children(node)

    def end_of_fit(self, start: int, budget: int, used: Group) -> int:
        """The index after the last group that fits in `budget` beside `used`, when they are taken from `start` on."""
        node = self._first_leaf + start
        while True:
            with_node = used + self._nodes[node]
            if with_node.total <= budget:
                used = with_node
                node += 1
                if node.bit_count() == 1:  # past the end of its level
                    return self._count
                if node % 2 == 0:
                    node //= 2
            elif node < self._first_leaf:
                node *= 2
            else:
                return node - self._first_leaf

    def _add_children(self, node: int) -> None:
        self._nodes[node] = self._nodes[2 * node] + self._nodes[2 * node + 1]
