"""`DeviceMap`, the one answer to where a weight lives and where it computes, for placing and for planning."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TypeAlias

import torch

from .blocks import OFFLOADED, entry_for


# One name for each device: the index of a GPU, or else "cpu", "disk" or torch's name, such as "mps".
Place: TypeAlias = int | str


@dataclass(frozen=True)
class DeviceMap:
    """Names of modules and weights, each with a place. The most specific entry that covers a weight decides."""

    entries: Mapping[str, Place]
    # Where offloaded weights compute: the GPU with the lowest index, or the CPU if the map has no GPU.
    main: Place

    @classmethod
    def of(cls, entries: Mapping[str, Place | torch.device], main: Place | torch.device | None = None) -> "DeviceMap":
        """From entries without patterns, whose devices torch takes."""
        places = {name: canonical(device) for name, device in entries.items()}
        return cls(MappingProxyType(places), _first_gpu(places.values()) if main is None else canonical(main))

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


def canonical(device: Place | torch.device) -> Place:
    kind, _, index = str(device).partition(":")
    if kind.isdecimal():
        return int(kind)
    if kind == "cuda" and index:
        return int(index)
    if kind == "cuda":
        return torch.cuda.current_device() if torch.cuda.is_available() else 0
    return kind if kind == "cpu" else str(device)


def _first_gpu(places: Iterable[Place]) -> Place:
    gpus = set(places) - {*OFFLOADED, "meta"}
    indices = [gpu for gpu in gpus if isinstance(gpu, int)]
    return min(indices) if indices else min(gpus, key=str, default="cpu")
