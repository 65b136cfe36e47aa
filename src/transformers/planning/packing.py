"""Chooses a device for each part of one model."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ..placement.blocks import entry_for, tied_parts
from ..placement.places import Place, in_order
from .footprint import Footprint
from .groups import Group, GroupSums
from .workload import Workload


class Packer:
    def __init__(self, footprint: Footprint, workload: Workload) -> None:
        self.footprint, self.rows = footprint, workload.rows
        tied = tied_parts(footprint.model, [part.name for part in footprint.parts])
        self.groups = [Group(names) for names in tied]
        group_of = {name: group for group in self.groups for name in group.names}
        self.experts: list[Group] = []
        for part, need in zip(footprint.parts, footprint.needs(workload)):
            group = group_of[part.name]
            experts = Group(working=need.working, early=need.early, block=group)
            group.size += sum(part.weights.values())
            group.held += need.cache + need.surplus
            group.working = max(group.working, need.working)
            group.expert_copies = max(group.expert_copies, need.expert_copies)
            group.early = max(group.early, need.early)
            for name, size in part.weights.items():
                if (entry := entry_for(name, footprint.offloading.experts)) is None or not part.layer:
                    group.weights.append(name)
                else:
                    if entry not in experts.names:
                        experts.names.append(entry)
                    experts.weights.append(name)
                    experts.size += size
            if experts.names:
                self.experts.append(experts)

    @property
    def whole(self) -> int:
        """The bytes that the model needs on one device."""
        return sum(self.groups, Group()).total

    def on_gpus(self, budgets: Mapping[Place, int]) -> dict[str, Place] | None:
        """On the fewest GPUs, which cross the least, and as evenly as their budgets allow."""
        by_size = sorted(_gpus(budgets), key=lambda gpu: -budgets[gpu])
        for count in range(1, len(by_size) + 1):
            for order in (in_order(by_size[:count]), by_size[:count]):
                if device_map := _fill(self.groups, {gpu: budgets[gpu] for gpu in order}):
                    low, high = 0.0, 1.0
                    for _ in range(12):
                        share = (low + high) / 2
                        tighter = _fill(self.groups, {gpu: int(share * budgets[gpu]) for gpu in order})
                        device_map, low, high = (tighter, low, share) if tighter else (device_map, share, high)
                    return device_map
        return None

    def with_offload(self, budgets: Mapping[Place, int]) -> dict[str, Place] | None:
        """Offloads no more than it must. Without room on a GPU even then, the CPU computes."""
        for gpus in ([in_order(_gpus(budgets))] if _gpus(budgets) else []) + [["cpu"] * ("cpu" in budgets)]:
            allowed = ["cpu"] if self.footprint.offloading.needs_pinning else ["cpu", "disk"]
            stores: dict[Place, int] = {
                store: budgets[store] for store in allowed if store in budgets and store not in gpus
            }
            if gpus and (device_map := self._offloading({gpu: budgets[gpu] for gpu in gpus}, stores)):
                return device_map
        return None

    def _offloading(self, gpus: dict[Place, int], stores: dict[Place, int]) -> dict[str, Place] | None:
        """Offloads one group after another until the rest fit. The first of `gpus` is the main one."""
        offloading = self.footprint.offloading
        resident = _Resident(self.groups)
        stored: list[Group] = []
        # What is offloaded computes on the main GPU, and has its cache there.
        fetching = Group()
        candidates = iter(self._cheapest_first())
        while not resident.fits(gpus, fetching):
            group = next(candidates, None)
            if group is None:
                return None
            resident.remove(group)
            stored.append(Group(group.names, size=sum(map(offloading.stored, group.weights))))
            fetching += self._when_offloaded(group)

        on_gpus = _fill(resident.groups(), gpus, fetching)
        # The disk gets those that a token reads least of.
        in_stores = _fill(reversed(stored), stores)
        if on_gpus is None or in_stores is None:
            return None
        return on_gpus | dict(reversed(in_stores.items()))

    def _when_offloaded(self, group: Group) -> Group:
        """What `group` still takes on the main GPU."""
        load = self.footprint.load_room(group.weights)
        return Group(
            size=sum(map(self.footprint.offloading.staying, group.weights)),
            held=group.held,
            working=group.working + load if group.working else 0,
            early=group.early + load if group.early else 0,
        )

    def _cheapest_first(self) -> list[Group]:
        """By the share of itself that a token fetches. Of equals the first, which then adds no crossing."""
        offloading = self.footprint.offloading

        def cost(group: Group) -> tuple[bool, float, bool]:
            stored = sum(map(offloading.stored, group.weights))
            share = sum(offloading.fetched(name, self.rows) for name in group.weights) / stored
            is_dense = group.block is None and not all(map(offloading.is_table, group.weights))
            return is_dense, round(share, 1), not group.held

        def may_leave(group: Group) -> bool:
            return all(map(offloading.is_possible, group.weights)) and any(map(offloading.stored, group.weights))

        experts = list(filter(may_leave, self.experts))
        anchored = {group.block for group in self.experts if not may_leave(group)}
        return sorted(
            [*(group for group in self.groups if may_leave(group) and group not in anchored), *experts], key=cost
        )


class _Resident:
    """The groups that are not offloaded, in the order in which they run."""

    def __init__(self, groups: list[Group]) -> None:
        self._indices = {group: index for index, group in enumerate(groups)}
        self._row: list[Group | None] = list(groups)
        self._sums = GroupSums(groups)
        self._first = 0  # the index of the first that is left

    def groups(self) -> list[Group]:
        return [group for group in self._row if group is not None]

    def remove(self, group: Group) -> None:
        """Takes out a whole group, or the experts of one."""
        index = self._indices[group.block or group]
        rest = None
        if group.block is not None:
            rest = replace(group.block, size=self._sums[index].size - group.size, expert_copies=0)
        self._row[index] = rest
        self._sums[index] = rest or Group()
        while self._first < len(self._row) and self._row[self._first] is None:
            self._first += 1

    def fits(self, budgets: dict[Place, int], fetching: Group) -> bool:
        """Whether `_fill` places them all, with some on the first device, which is the main one only then."""
        first_budget, *other_budgets = budgets.values()
        end = self._sums.end_of_fit(self._first, first_budget, fetching)
        if end == self._first:
            return False
        for budget in other_budgets:
            end = self._sums.end_of_fit(end, budget, Group())
        return end == len(self._row)


def _gpus(budgets: Mapping[Place, int]) -> list[Place]:
    return [device for device, size in budgets.items() if device not in ("cpu", "disk") and size > 0]


def _fill(groups: Iterable[Group], budgets: dict[Place, int], first: Group | None = None) -> dict[str, Place] | None:
    """Fills the devices in turn. `first` is on the first already."""
    device_map: dict[str, Place] = {}
    devices, used = list(budgets), first or Group()
    for group in groups:
        while devices and (used + group).total > budgets[devices[0]]:
            devices, used = devices[1:], Group()
        if not devices:
            return None
        used += group
        device_map |= dict.fromkeys(group.names, devices[0])
    return device_map
