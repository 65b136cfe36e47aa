"""The memory that a model takes on each device under a map, and where its activations cross."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from ..placement.blocks import entry_for, tied_groups
from ..placement.expert_cache.layers import ExpertLayer, offloaded_layers
from ..placement.parsed_map import DeviceMap
from ..placement.places import Place
from .footprint import Footprint, Part
from .workload import Workload


@dataclass
class Usage:
    weights: int = 0
    cache: int = 0
    working: int = 0
    expert_cache: int = 0
    parts: list[str] = field(default_factory=list)

    @property
    def total(self) -> int:
        return self.weights + self.expert_cache + self.cache + self.working


class Layout:
    def __init__(self, footprint: Footprint, device_map: DeviceMap) -> None:
        self.footprint = footprint
        self.device_map = device_map
        self.main = device_map.main
        self.places = {name: self._home_of([name]) for part in footprint.parts for name in part.weights}
        for names in tied_groups(footprint.model):
            self.places |= dict.fromkeys(names, self._home_of(names))

    def _home_of(self, names: list[str]) -> Place:
        """A buffer that the map leaves out is on the main device."""
        home = self.device_map.home_of(names)
        return self.main if home is None else home

    @cached_property
    def cached_layers(self) -> list[ExpertLayer]:
        """Those that a cache of experts would serve."""
        return offloaded_layers(self.footprint.expert_layers, self.device_map)

    def hit_rate(self, workload: Workload, expert_cache: int) -> float:
        """
        The share of a step's experts that is taken to be in the cache.

        It is fitted to Granite's 1B mixture, whose routing repeats itself least of those that were traced. A step with
        more experts than there are slots evicts none, and so hits only the share that is held.
        """
        layers = self.cached_layers
        if not expert_cache or not layers:
            return 0.0
        held = min(expert_cache / sum(layer.experts * layer.expert_size for layer in layers), 1)
        needed = 1 - (1 - layers[0].top_k / layers[0].experts) ** workload.rows
        return held if needed > held else 1 - (1 - held) ** 2

    def computes_on(self, weight: str) -> Place:
        return self.device_map.computes_on(self.places[weight])

    def usage(self, workload: Workload, is_cached: bool = False) -> dict[Place, Usage]:
        """Without a cache of experts itself. Cached experts need the working room of those on the GPU."""
        usage: dict[Place, Usage] = defaultdict(Usage)
        rooms: dict[Place, list[tuple[int, int]]] = defaultdict(list)
        offloading = self.footprint.offloading
        pinning_room = 0
        for part, need in zip(self.footprint.parts, self.footprint.needs(workload)):
            offloaded = []
            for name, size in part.weights.items():
                if self.places[name] != self.computes_on(name):
                    offloaded.append(name)
                    for store, stored in self._stores(name).items():
                        usage[store].weights += stored
                    if self.main != "cpu":
                        pinning_room += offloading.pinning_room(name)
                    size = offloading.staying(name)
                usage[self.computes_on(name)].weights += size
            for place, label in self._labels(part):
                usage[place].parts.append(label)
            devices = list(dict.fromkeys(map(self.computes_on, part.weights)))
            usage[devices[0]].cache += need.cache
            usage[devices[0]].working += need.surplus
            working = need.working
            if is_cached or not any(entry_for(name, offloading.experts) for name in offloaded):
                working += need.expert_copies
            for device in devices:
                load = self.footprint.load_room(offloaded) if device == self.main else 0
                rooms[device].append((0, need.early + load) if need.early else (working + load, 0))
        for device, sizes in rooms.items():
            working, early = map(max, zip(*sizes))
            usage[device].working = max(usage[device].working + working, early - usage[device].cache)
        if pinning_room:
            usage[self.main].working += pinning_room
        return usage

    def _stores(self, name: str) -> dict[Place, int]:
        """Where the bytes of an offloaded weight are."""
        offloading = self.footprint.offloading
        stored, in_ram = offloading.stored(name), offloading.never_on_disk(name)
        if self.places[name] == "disk" and in_ram:
            return {"disk": stored - in_ram, "cpu": in_ram}
        return {self.places[name]: stored}

    def _labels(self, part: Part) -> list[tuple[Place, str]]:
        """Each place of `part`, with its name there. Experts that are apart from their block go by their own."""
        home = self.places[next(iter(part.weights))]
        labels: dict[tuple[Place, str], None] = {}
        for name in part.weights:
            place = self.places[name]
            experts = entry_for(name, self.footprint.offloading.experts) if place != home else None
            labels[place, experts or part.name] = None
        return list(labels)

    def fetched(self, workload: Workload, expert_cache: int = 0) -> dict[Place, int]:
        """The bytes per decoded token that come from "cpu" and from "disk"."""
        fetched: dict[Place, float] = {"cpu": 0, "disk": 0}
        hit_rate = self.hit_rate(workload, expert_cache)
        cached = {layer.path: layer for layer in self.cached_layers} if expert_cache else {}
        for name, place in self.places.items():
            if place != self.computes_on(name):
                size = self.footprint.offloading.fetched(name, workload.rows)
                if entry_for(name, cached) is not None:
                    size *= 1 - hit_rate
                stores = self._stores(name)
                total = sum(stores.values())
                for store, stored in stores.items():
                    if store != self.main:
                        fetched[store] += size * stored / total if total else size
        return {place: round(size / workload.batch_size) for place, size in fetched.items()}

    def crossings(self) -> list[tuple[Place, Place, str]]:
        """From where, to where, and before which part."""
        path = [(self.computes_on(name), part.name) for part in self.footprint.parts for name in part.weights]
        return [(here, there, name) for (here, _), (there, name) in pairwise(path) if here != there]
