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
from .updates import STATE_COPIES, Updates, step_room
from .workload import Workload


@dataclass
class Usage:
    """The bytes that a model takes on one device, and the names of its parts there."""

    weights: int = 0
    cache: int = 0
    working: int = 0
    expert_cache: int = 0
    activations: int = 0
    gradients: int = 0
    optimizer: int = 0
    parts: list[str] = field(default_factory=list)

    @property
    def total(self) -> int:
        training = self.activations + self.gradients + self.optimizer
        return self.weights + self.expert_cache + self.cache + self.working + training


class Layout:
    """Works out where each weight is stored and where it computes, and what that costs."""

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
        """The layers that a cache of experts would serve."""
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
        all_experts = sum(layer.experts * layer.expert_size for layer in layers)
        share_held = min(expert_cache / all_experts, 1)
        share_per_row = layers[0].top_k / layers[0].experts
        share_per_step = 1 - (1 - share_per_row) ** workload.rows
        if share_per_step > share_held:
            return share_held
        return 1 - (1 - share_held) ** 2

    def computes_on(self, weight: str) -> Place:
        return self.device_map.computes_on(self.places[weight])

    def _is_offloaded(self, weight: str) -> bool:
        return self.places[weight] != self.computes_on(weight)

    def usage(self, workload: Workload, is_cached: bool = False) -> dict[Place, Usage]:
        """
        Returns the memory on each device, without a cache of experts itself.

        With `is_cached`, offloaded experts need the working room of those on the GPU.
        """
        offloading = self.footprint.offloading
        usage: dict[Place, Usage] = defaultdict(Usage)
        # Parts run one at a time, so a device needs the room of its largest.
        peak_working: dict[Place, int] = defaultdict(int)
        peak_early: dict[Place, int] = defaultdict(int)
        pinning_room = 0
        for part, need in zip(self.footprint.parts, self.footprint.needs(workload)):
            self._add_weights(part, usage)
            offloaded = [name for name in part.weights if self._is_offloaded(name)]
            if self.main != "cpu" and not workload.training:
                pinning_room += sum(map(offloading.pinning_room, offloaded))

            devices = list(dict.fromkeys(map(self.computes_on, part.weights)))
            usage[devices[0]].cache += need.cache
            usage[devices[0]].working += need.surplus
            usage[devices[0]].activations += need.activations

            working = need.working
            offloads_experts = any(entry_for(name, offloading.experts) for name in offloaded)
            if is_cached or not offloads_experts:
                working += need.expert_copies
            for device in devices:
                load = self.footprint.load_room(offloaded) if device == self.main else 0
                if need.early:
                    peak_early[device] = max(peak_early[device], need.early + load)
                else:
                    peak_working[device] = max(peak_working[device], working + load)

        for device in {*peak_working, *peak_early}:
            decoding = usage[device].working + peak_working[device]
            # An encoder runs while the cache is still empty, and so can use its room.
            encoding = peak_early[device] - usage[device].cache
            usage[device].working = max(decoding, encoding)
        self._add_adapter_room(usage)
        self._add_updates(self.footprint.updates(workload), usage)
        if pinning_room:
            usage[self.main].working += pinning_room
        return usage

    def _add_adapter_room(self, usage: dict[Place, Usage]) -> None:
        """An adapter is read before there is a cache or an activation, and so can use their room."""
        room: dict[Place, int] = defaultdict(int)
        for name, size in self.footprint.empty.adapter_in_file.items():
            room[self.computes_on(name)] += size
        for device, size in room.items():
            used = usage[device]
            used.working = max(used.working, size - used.cache - used.activations)

    def _add_updates(self, updates: Updates, usage: dict[Place, Usage]) -> None:
        """Counts what lies beside trained or merged weights. For those on disk, it is in RAM."""
        trained: dict[Place, list[str]] = defaultdict(list)
        for name, place in self.places.items():
            if updates.largest([name]):
                trained["cpu" if place == "disk" else place].append(name)
            if updates.gradients([name]) and place == "disk":  # a weight is in RAM once a step has changed it
                changed = self._stores(name)["disk"]
                usage["disk"].weights -= changed
                usage["cpu"].weights += changed

        for place, names in trained.items():
            used = usage[place]
            used.gradients = updates.gradients(names)
            used.optimizer = STATE_COPIES * used.gradients
            is_store = place == "cpu" and self.main != "cpu"
            room = step_room(0 if is_store else used.gradients, updates.largest(names))
            # The activations are gone by the optimizer's step, which can use their room.
            used.working = max(used.working, room - used.activations - used.cache)
            used.activations += (updates.when_offloaded if is_store else updates).kept_copies(names)

    def _add_weights(self, part: Part, usage: dict[Place, Usage]) -> None:
        """Counts the part's weights where they are stored, and lists the part there."""
        for name, size in part.weights.items():
            if self._is_offloaded(name):
                for store, stored in self._stores(name).items():
                    usage[store].weights += stored
                usage[self.computes_on(name)].weights += self.footprint.offloading.staying(name)
            else:
                usage[self.computes_on(name)].weights += size
        for place, label in self._labels(part):
            usage[place].parts.append(label)

    def _stores(self, name: str) -> dict[Place, int]:
        """Where the bytes of an offloaded weight are."""
        offloading = self.footprint.offloading
        stored = offloading.stored(name)
        in_ram = offloading.never_on_disk(name)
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
        for name in filter(self._is_offloaded, self.places):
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
        """Lists each move of the activations: from where, to where, and before which part."""
        path = [(self.computes_on(name), part.name) for part in self.footprint.parts for name in part.weights]
        return [(here, there, name) for (here, _), (there, name) in pairwise(path) if here != there]
