"""`DeviceMap`, the one answer to where a weight lives and where it computes, for placing and for planning."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from torch import nn

from ..utils import logging
from . import completion
from .blocks import OFFLOADED, entry_for, tied_groups
from .patterns import is_pattern, names_in, spelled_out
from .places import Place, Spelling, canonical, in_order
from .suggestions import listed
from .unknown_entries import explained


logger = logging.get_logger(__name__)


@dataclass(frozen=True)
class DeviceMap:
    """Names of modules and weights, each with a place. The most specific entry that covers a weight decides."""

    entries: Mapping[str, Place]
    # Where offloaded weights compute: the GPU with the lowest index, or the CPU if the map has no GPU.
    main: Place
    # The map in the user's spelling, with names in place of patterns.
    written: Mapping[str, Spelling] = field(default_factory=dict, compare=False)
    # Those of its entries that name nothing in the model.
    unknown: frozenset[str] = field(default=frozenset(), compare=False)

    @classmethod
    def of(cls, entries: Mapping[str, Spelling], main: Spelling | None = None) -> "DeviceMap":
        """From entries without patterns, whose devices torch takes."""
        places = {name: canonical(device) for name, device in entries.items()}
        main = main_among(places.values()) if main is None else canonical(main)
        return cls(MappingProxyType(places), main, MappingProxyType(dict(entries)))

    @classmethod
    def parse(cls, model: nn.Module, device_map: Mapping[str, object]) -> "DeviceMap":
        """
        From what a user wrote for `model`. The devices need not be on this machine.

        The result's entries are those to load with: none is inside another, and they cover tied weights and saved
        buffers too. A bad device or a parameter with no place is a `ValueError`, and an unknown entry a warning.
        """
        written = cls.of(spelled_out(model, device_map))
        if list(written.entries) == [""]:
            return written

        names = names_in(model)
        known = set(names)
        unknown = [entry for entry in written.entries if entry not in known]
        entries = {entry: place for entry, place in written.entries.items() if entry in known}
        entries = cls.of(entries)._with_tied_weights_placed(model)
        if gaps := completion.gaps_in(model, entries):
            hint = explained(unknown, names) if unknown else 'Add them, or a default such as `"": 0`.'
            raise ValueError(f"The device map gives no place to {listed(map(repr, gaps))}. {hint}")
        if unknown:
            logger.warning(f"Some entries of the device map are ignored. {explained(unknown, names)}")

        entries = completion.with_parametrized_modules_whole(model, entries)
        entries = completion.with_saved_buffers_placed(model, entries)
        entries = completion.flattened(model, entries)
        if len(set(entries.values())) == 1:
            # On stock, an unknown entry with a second device is enough to get the hooks, which move the inputs.
            entries |= {entry: written.entries[entry] for entry in unknown if not is_pattern(entry)}
        return replace(cls.of(entries), written=written.written, unknown=frozenset(unknown))

    def place_of(self, name: str) -> Place | None:
        """The place that is written for a module or a weight, if any is."""
        entry = entry_for(name, self.entries)
        return None if entry is None else self.entries[entry]

    def home_of(self, names: Iterable[str]) -> Place | None:
        """Where the one tensor lives that has all these names: on a GPU if any name is, and on disk if all are."""
        written = [self.place_of(name) for name in sorted(names)]
        places = [place for place in written if place is not None]
        return min(places, key=lambda place: (place == "disk", place == "cpu"), default=None)

    def computes_on(self, place: Place) -> Place:
        return self.main if place in OFFLOADED else place

    @property
    def has_offloading(self) -> bool:
        places = set(self.entries.values())
        return "disk" in places or ("cpu" in places and self.main != "cpu")

    def _with_tied_weights_placed(self, model: nn.Module) -> dict[str, Place]:
        """The entries, and more by which a tied weight that has no place, or is on disk alone, goes to its home."""
        entries = dict(self.entries)
        for names in tied_groups(model):
            home = self.home_of(names)
            if home is None:
                continue
            for name in names:
                place = self.place_of(name)
                if place is None or (place == "disk" and home != "disk"):
                    entries[completion.entry_to_add(model, name, entries)] = home
        return entries


def main_among(places: Iterable[Place]) -> Place:
    """The first GPU of `places`, or the CPU if there is none."""
    gpus = in_order(set(places) - {*OFFLOADED, "meta"})
    return gpus[0] if gpus else "cpu"
