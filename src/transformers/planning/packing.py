"""Chooses a device for each part of one model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from ..placement.blocks import entry_for, tied_parts
from ..placement.parsed_map import main_among
from ..placement.places import Place, in_order
from .footprint import Footprint
from .workload import Workload


@dataclass(eq=False)
class Group:
    """Entries of a map that go to one device: parts whose weights are tied, or the routed experts of a block."""

    names: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    size: int = 0
    held: int = 0  # the cache
    working: int = 0
    early: int = 0
    # For experts, where they are unless offloaded
    block: "Group | None" = None

    def __add__(self, other: "Group") -> "Group":
        working, early = max(self.working, other.working), max(self.early, other.early)
        return Group(size=self.size + other.size, held=self.held + other.held, working=working, early=early)

    @property
    def total(self) -> int:
        return self.size + max(self.held + self.working, self.early)


class Packer:
    def __init__(self, footprint: Footprint, workload: Workload) -> None:
        self.footprint, self.rows = footprint, workload.rows
        tied = tied_parts(footprint.model, [part.name for part in footprint.parts])
        self.groups = [Group(names) for names in tied]
        group_of = {name: group for group in self.groups for name in group.names}
        self.experts: list[Group] = []
        for part, need in zip(footprint.parts, footprint.needs(workload)):
            group = group_of[part.name]
            experts = Group(working=need.working, early=need.early)
            group.size += sum(part.weights.values())
            group.held, group.working = group.held + need.cache + need.surplus, max(group.working, need.working)
            group.early = max(group.early, need.early)
            for name, size in part.weights.items():
                if (entry := entry_for(name, footprint.offloading.experts)) is None or not part.layer:
                    group.weights.append(name)
                else:
                    experts.names += [entry] * (entry not in experts.names)
                    experts.weights.append(name)
                    experts.size += size
            self.experts += [replace(experts, block=group)] * bool(experts.names)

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
        offloading = self.footprint.offloading
        resident = {group: replace(group) for group in self.groups}
        stored: list[Group] = []
        fetching = Group()
        for group in [None, *self._cheapest_first()]:
            if group is not None:
                if group.block is None:
                    del resident[group]
                else:
                    resident[group.block].size -= group.size
                stored.append(Group(group.names, size=sum(map(offloading.stored, group.weights))))
                # What is offloaded computes on the first GPU, and has its cache there.
                load, staying = self.footprint.load_room(group.weights), sum(map(offloading.staying, group.weights))
                working, early = (room and room + load for room in (group.working, group.early))
                fetching += replace(group, size=staying, working=working, early=early)
            placed = _fill(resident.values(), gpus, fetching)
            if placed and main_among(placed.values()) == next(iter(gpus)):
                # The disk gets those that a token reads least of.
                in_stores = _fill(reversed(stored), stores)
                return None if in_stores is None else placed | dict(reversed(in_stores.items()))
        return None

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
        anchored = {group.block for group in self.experts if group not in experts}
        return sorted(
            [*(group for group in self.groups if may_leave(group) and group not in anchored), *experts], key=cost
        )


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
