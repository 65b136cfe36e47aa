"""Chooses a device for each part of one model."""

from collections.abc import Mapping
from dataclasses import dataclass

from .footprint import Footprint, Workload
from .memory import Device
from .usage import load_room, main_device


@dataclass
class Group:
    """Parts that go to one device, because their weights are tied."""

    names: list[str]
    is_block: bool
    weights: int = 0
    held: int = 0  # with the cache
    working: int = 0
    load_room: int = 0


class Packer:
    def __init__(self, footprint: Footprint, workload: Workload) -> None:
        leaders = list(range(len(footprint.parts)))
        for pair in footprint.tied.items():
            first, second = sorted(leaders[footprint.home_of(name)] for name in pair)
            leaders = [first if leader == second else leader for leader in leaders]
        groups: dict[int, Group] = {}
        for leader, part, (cache, surplus, working) in zip(leaders, footprint.parts, footprint.needs(workload)):
            group = groups.setdefault(leader, Group([], part.layer is not None))
            group.names.append(part.name)
            group.weights, group.held = group.weights + part.size, group.held + cache + surplus
            group.working, group.load_room = max(group.working, working), max(group.load_room, load_room(part))
        self.groups = list(groups.values())
        # Quantized weights are not offloaded as they are.
        self.may_offload = not footprint.model.is_quantized

    @property
    def whole(self) -> int:
        """The bytes that the model needs on one device."""
        return sum(group.weights + group.held for group in self.groups) + max(group.working for group in self.groups)

    def on_gpus(self, budgets: Mapping[Device, int]) -> dict[str, Device] | None:
        """On the fewest GPUs, which cross the least, and as evenly as their budgets allow."""
        by_size = sorted(_gpus(budgets), key=lambda gpu: -budgets[gpu])
        for count in range(1, len(by_size) + 1):
            for order in (sorted(by_size[:count], key=str), by_size[:count]):
                if device_map := _fill(self.groups, {gpu: budgets[gpu] for gpu in order}):
                    low, high = 0.0, 1.0
                    for _ in range(12):
                        share = (low + high) / 2
                        tighter = _fill(self.groups, {gpu: int(share * budgets[gpu]) for gpu in order})
                        device_map, low, high = (tighter, low, share) if tighter else (device_map, share, high)
                    return device_map
        return None

    def with_offload(self, budgets: Mapping[Device, int]) -> dict[str, Device] | None:
        """Offloads the first blocks: they run on the first GPU, right before its own, and so add no crossing."""
        others = sorted((group for group in self.groups if not group.is_block), key=lambda group: -group.weights)
        candidates = [group for group in self.groups if group.is_block] + others
        for gpus in ([sorted(_gpus(budgets), key=str)] if _gpus(budgets) else []) + [["cpu"] * ("cpu" in budgets)]:
            stores = [store for store in ("cpu", "disk") if store in budgets and store not in gpus]
            for count in range(len(candidates) if self.may_offload else 1) if gpus else ():
                offloaded = candidates[:count]
                stored = _store(offloaded, {store: budgets[store] for store in stores})
                if stored is None:
                    break
                resident = [group for group in self.groups if not any(group is other for other in offloaded)]
                held = sum(group.held for group in offloaded)
                working = max((group.working + group.load_room for group in offloaded), default=0)
                placed = _fill(resident, {gpu: budgets[gpu] for gpu in gpus}, held, working)
                if placed and main_device(set(placed.values())) == gpus[0]:
                    return stored | placed
        return None


def _gpus(budgets: Mapping[Device, int]) -> list[Device]:
    return [device for device, size in budgets.items() if device not in ("cpu", "disk") and size > 0]


def _fill(
    groups: list[Group], budgets: dict[Device, int], used: int = 0, working: int = 0
) -> dict[str, Device] | None:
    """Fills the devices in turn. The first starts with `used` bytes, and needs at least `working` more."""
    device_map: dict[str, Device] = {}
    devices = list(budgets)
    for group in groups:
        while devices and used + group.weights + group.held + max(working, group.working) > budgets[devices[0]]:
            devices, used, working = devices[1:], 0, 0
        if not devices:
            return None
        used, working = used + group.weights + group.held, max(working, group.working)
        device_map |= dict.fromkeys(group.names, devices[0])
    return device_map


def _store(groups: list[Group], budgets: dict[Device, int]) -> dict[str, Device] | None:
    return _fill([Group(group.names, group.is_block, group.weights) for group in groups], budgets)
