"""The memory that a model takes on each device under a map, and where its activations cross."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from ..placement.blocks import entry_for
from .footprint import Footprint, Part, Workload
from .memory import Device


@dataclass
class Usage:
    weights: int = 0
    cache: int = 0
    working: int = 0
    parts: list[str] = field(default_factory=list)

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.working


def main_device(devices: set[Device]) -> Device:
    """Where accelerate computes with offloaded weights."""
    return min(devices - {"cpu", "disk"}, key=str, default="cpu")


def load_room(part: Part) -> int:
    """Accelerate loads one module's own weights at a time."""
    by_module: dict[str, int] = defaultdict(int)
    for name, size in part.weights.items():
        by_module[name.rpartition(".")[0]] += size
    return max(by_module.values())


class Layout:
    """`device_map` must have canonical devices, and a place for every parameter."""

    def __init__(self, footprint: Footprint, device_map: Mapping[str, Device]) -> None:
        self.footprint, self.main = footprint, main_device(set(device_map.values()))
        entries = {name: entry_for(name, device_map) for part in footprint.parts for name in part.weights}
        self.written = {name: self.main if entry is None else device_map[entry] for name, entry in entries.items()}
        # Tied weights are one tensor, which accelerate takes from the first name that it finds in memory.
        self.places = dict(self.written)
        for group in self.tied_groups():
            home = min(sorted(group), key=lambda name: self.written[name] in ("cpu", "disk"))
            self.places |= dict.fromkeys(group, self.written[home])

    def tied_groups(self) -> list[list[str]]:
        groups: dict[str, list[str]] = {}
        for target, source in self.footprint.tied.items():
            groups.setdefault(source, [source]).append(target)
        return list(groups.values())

    def computes_on(self, weight: str) -> Device:
        return self.main if self.places[weight] in ("cpu", "disk") else self.places[weight]

    def usage(self, workload: Workload) -> dict[Device, Usage]:
        usage: dict[Device, Usage] = defaultdict(Usage)
        room: dict[Device, int] = defaultdict(int)
        for part, (cache, surplus, working) in zip(self.footprint.parts, self.footprint.needs(workload)):
            for name, size in part.weights.items():
                usage[self.places[name]].weights += size
            for device in dict.fromkeys(self.places[name] for name in part.weights):
                usage[device].parts.append(part.name)
            devices = list(dict.fromkeys(map(self.computes_on, part.weights)))
            usage[devices[0]].cache += cache
            usage[devices[0]].working += surplus
            is_loaded = any(self.places[name] != self.computes_on(name) for name in part.weights)
            for device in devices:
                room[device] = max(room[device], working + (load_room(part) if is_loaded else 0))
        for device, size in room.items():
            usage[device].working += size
        return usage

    def crossings(self) -> list[tuple[Device, Device, str]]:
        """From where, to where, and before which part."""
        path = [(self.computes_on(name), part.name) for part in self.footprint.parts for name in part.weights]
        return [(here, there, name) for (here, _), (there, name) in pairwise(path) if here != there]
