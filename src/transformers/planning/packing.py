"""Chooses a device for each part of one model."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ..placement.blocks import OFFLOADED, entry_for, tied_parts
from ..placement.places import Place, in_order
from .footprint import Footprint, Need, Part
from .groups import Group, GroupSums
from .memory import gpus_in
from .updates import Updates, step_room
from .workload import Workload


# The steps of the search for the smallest share of each budget in which a model fits
BISECTION_STEPS = 12


class Packer:
    """Makes device maps for one model and one workload. A method returns None if the model does not fit its way."""

    def __init__(self, footprint: Footprint, workload: Workload) -> None:
        self.footprint = footprint
        self.rows = workload.rows
        self.may_pin = workload.training is None
        self.updates = footprint.updates(workload)
        tied = tied_parts(footprint.model, [part.name for part in footprint.parts])
        self.groups = [Group(names) for names in tied]
        group_of = {name: group for group in self.groups for name in group.names}
        self.experts: list[Group] = []
        for part, need in zip(footprint.parts, footprint.needs(workload)):
            self._add_part(part, need, group_of[part.name])

    def _add_part(self, part: Part, need: Need, group: Group) -> None:
        """Counts `part` in `group`. Its routed experts also get a group of their own, to be offloaded alone."""
        group.size += sum(part.weights.values())
        self._add_updates(part.weights, group)
        group.loading += self.footprint.adapter_room(part.weights)
        group.held += need.cache + need.surplus + need.activations
        group.working = max(group.working, need.working)
        group.expert_copies = max(group.expert_copies, need.expert_copies)
        group.early = max(group.early, need.early)

        experts = Group(working=need.working, early=need.early, block=group)
        for name, size in part.weights.items():
            entry = entry_for(name, self.footprint.offloading.experts)
            if entry is None or not part.layer:
                group.weights.append(name)
                continue
            if entry not in experts.names:
                experts.names.append(entry)
            experts.weights.append(name)
            experts.size += size
        if experts.names:
            experts.loading = self.footprint.adapter_room(experts.weights)
            self._add_updates(experts.weights, experts)
            self.experts.append(experts)

    def _add_updates(self, weights: Collection[str], group: Group) -> None:
        """Counts in `group` what training these weights takes."""
        group.size += self.updates.beside(weights)
        group.trained += self.updates.gradients(weights)
        group.largest_trained = max(group.largest_trained, self.updates.largest(weights))

    @property
    def whole(self) -> int:
        """The bytes that the model needs on one device."""
        return sum(self.groups, Group()).total

    def on_gpus(self, budgets: Mapping[Place, int]) -> dict[str, Place] | None:
        """Uses the fewest GPUs, which means the fewest crossings, and fills them as evenly as their budgets allow."""
        largest_first = sorted(gpus_in(budgets), key=lambda gpu: -budgets[gpu])
        for count in range(1, len(largest_first) + 1):
            chosen = largest_first[:count]
            for order in (in_order(chosen), chosen):
                if device_map := _fill_evenly(self.groups, {gpu: budgets[gpu] for gpu in order}):
                    return device_map
        return None

    def with_offload(self, budgets: Mapping[Place, int]) -> dict[str, Place] | None:
        """Computes on the GPUs, and offloads no more than it must. One too small to be the main is skipped."""
        gpus = in_order(gpus_in(budgets))
        stores: dict[Place, int] = {store: budgets[store] for store in ("cpu", "disk") if store in budgets}
        for main in range(len(gpus)):
            if device_map := self._offloading({gpu: budgets[gpu] for gpu in gpus[main:]}, stores):
                return device_map
        return None

    def on_cpu(self, budgets: Mapping[Place, int]) -> dict[str, Place] | None:
        """Computes on the CPU, and offloads to the disk what does not fit in RAM."""
        if "cpu" not in budgets:
            return None
        stores: dict[Place, int] = {}
        if "disk" in budgets:
            stores["disk"] = budgets["disk"]
        return self._offloading({"cpu": budgets["cpu"]}, stores)

    def fetches_dense_weights(self, device_map: Mapping[str, Place]) -> bool:
        """Whether the map offloads weights that each token reads whole."""
        offloading = self.footprint.offloading
        offloaded = [group for group in self.groups if device_map[group.names[0]] in OFFLOADED]
        names = (name for group in offloaded for name in group.weights)
        return any(offloading.fetched(name, self.rows) and not offloading.is_table(name) for name in names)

    def _offloading(self, gpus: dict[Place, int], stores: dict[Place, int]) -> dict[str, Place] | None:
        """Offloads one group after another until the rest fit. The first of `gpus` is the main one."""
        resident = _Resident(self.groups, self.updates)
        stored: list[Group] = []
        # What is offloaded computes on the main GPU, and has its cache there.
        fetching = Group()
        candidates = iter(self._cheapest_first())
        while not resident.fits(gpus, fetching):
            group = next(candidates, None)
            if group is None:
                return None
            resident.remove(group)
            stored.append(group)
            fetching += self._when_offloaded(group, main=next(iter(gpus)))

        on_gpus = _fill(resident.groups(), gpus, fetching)
        in_stores = self._in_stores(stored, stores)
        lacks_ram = "cpu" not in gpus | stores and any(group.trained for group in stored)
        if on_gpus is None or in_stores is None or lacks_ram:
            return None
        return on_gpus | dict(reversed(in_stores.items()))

    def _in_stores(self, groups: list[Group], stores: dict[Place, int]) -> dict[str, Place] | None:
        """Fills the RAM and then the disk. The disk gets the first of `groups`, which a token reads least of."""
        offloading = self.footprint.offloading
        movable = []
        always_in_ram = step_room(0, self.updates.largest(name for group in groups for name in group.weights))
        for group in reversed(groups):
            in_ram = sum(map(self._never_on_disk, group.weights))
            stored = sum(map(offloading.stored, group.weights))
            movable.append(Group(group.names, size=stored - in_ram))
            always_in_ram += in_ram + self.updates.when_offloaded.beside(group.weights)
        if "cpu" in stores:
            if always_in_ram > stores["cpu"]:
                return None
            stores = stores | {"cpu": stores["cpu"] - always_in_ram}
        return _fill(movable, stores)

    def _never_on_disk(self, name: str) -> int:
        """A weight is in RAM once a step has changed it."""
        return max(self.footprint.offloading.never_on_disk(name), self.updates.gradients([name]))

    def _when_offloaded(self, group: Group, main: Place) -> Group:
        """What `group` still takes on the main device."""
        offloading = self.footprint.offloading
        load = self.footprint.load_room(group.weights)
        size = sum(map(offloading.staying, group.weights))
        if main == "cpu":
            size += sum(map(self._never_on_disk, group.weights))
        elif self.may_pin:
            size += sum(map(offloading.pinning_room, group.weights))
        left = Group(
            size=size,
            loading=self.footprint.adapter_room(group.weights),
            held=group.held,
            working=group.working + load if group.working else 0,
            early=group.early + load if group.early else 0,
        )
        if main == "cpu":
            self._add_updates(group.weights, left)
        return left

    def _cheapest_first(self) -> list[Group]:
        """
        Lists the groups that can be offloaded, by the share of each that a token fetches.

        Among equals the earliest comes first, since offloading it adds no crossing.
        """
        offloading = self.footprint.offloading

        def cost(group: Group) -> tuple[bool, float, bool]:
            stored = sum(map(offloading.stored, group.weights))
            share = sum(offloading.fetched(name, self.rows) for name in group.weights) / stored
            is_dense = group.block is None and not all(map(offloading.is_table, group.weights))
            return is_dense, round(share, 1), not group.held

        def can_offload(group: Group) -> bool:
            return all(map(offloading.is_possible, group.weights)) and any(map(offloading.stored, group.weights))

        experts = list(filter(can_offload, self.experts))
        # A block whose experts cannot be offloaded stays with them.
        anchored = {group.block for group in self.experts if not can_offload(group)}
        whole_groups = [group for group in self.groups if can_offload(group) and group not in anchored]
        return sorted(whole_groups + experts, key=cost)


class _Resident:
    """The groups that are not offloaded, in the order in which they run."""

    def __init__(self, groups: list[Group], updates: Updates) -> None:
        self._updates = updates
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
            rest.loading -= group.loading
            rest.trained -= group.trained
            rest.largest_trained = self._updates.largest(group.block.weights)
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


def _fill_evenly(groups: list[Group], budgets: dict[Place, int]) -> dict[str, Place] | None:
    """Fills the devices in turn, each to the smallest share of its budget at which all groups still fit."""
    device_map = _fill(groups, budgets)
    if not device_map:
        return None
    too_small = 0.0
    enough = 1.0
    for _ in range(BISECTION_STEPS):
        share = (too_small + enough) / 2
        shares = {device: int(share * budget) for device, budget in budgets.items()}
        if tighter := _fill(groups, shares):
            device_map = tighter
            enough = share
        else:
            too_small = share
    return device_map


def _fill(groups: Iterable[Group], budgets: dict[Place, int], first: Group | None = None) -> dict[str, Place] | None:
    """Fills the devices in turn. `first` is what the first device already holds."""
    device_map: dict[str, Place] = {}
    devices = list(budgets)
    used = first or Group()
    for group in groups:
        while devices and (used + group).total > budgets[devices[0]]:
            devices.pop(0)
            used = Group()
        if not devices:
            return None
        used += group
        device_map |= dict.fromkeys(group.names, devices[0])
    return device_map
