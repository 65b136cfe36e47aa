"""
Keeps `hf_device_map` true. Some maps cannot be followed to the letter: tied weights are one tensor, the parts of a
normalized weight stay together, and a weight that is named alone cannot go to disk.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import nn

from .blocks import ancestry, entry_for
from .offload.disk import is_on_disk
from .offload.pinned import is_pinned


Place: TypeAlias = int | str | torch.device


def true_map(model: nn.Module, written: dict[str, Place], dispatched: Mapping[str, Place]) -> dict[str, Place]:
    """
    `written` itself if each parameter lies where it says, or else a corrected copy.

    `dispatched` is the map that the hooks follow, which tells where a weight is that accelerate has put on `meta`.
    """
    places = _places(model, dispatched)
    misplaced = []
    for name, place in places.items():
        entry = entry_for(name, written)
        if entry is None or not _is_same(written[entry], place):
            misplaced.append(name)
    if not misplaced:
        return written

    places_below: dict[str, set[Place]] = defaultdict(set)
    for name, place in places.items():
        for ancestor in ancestry(name):
            places_below[ancestor].add(place)

    corrected = dict(written)
    for name in misplaced:
        # The largest module that moved as a whole, up to the entry that was wrong.
        entry = entry_for(name, written)
        whole = name
        for ancestor in ancestry(name):
            if len(places_below[ancestor]) == 1:
                whole = ancestor
            if ancestor == entry:
                break
        corrected[whole] = places[name]
    return corrected


def _places(model: nn.Module, dispatched: Mapping[str, Place]) -> dict[str, Place]:
    """Where each parameter is, under each of its names."""
    places: dict[str, Place] = {}
    has_pinned_weights = any(map(is_pinned, [*model.parameters(), *model.buffers()]))
    for name, weight in model.named_parameters(remove_duplicate=False):
        entry = entry_for(name, dispatched)
        if entry is None:
            continue
        if is_on_disk(weight):
            places[name] = "disk"
        elif is_pinned(weight):
            places[name] = "cpu"
        elif weight.is_meta or (has_pinned_weights and weight.ndim < 2 and dispatched[entry] == "cpu"):
            places[name] = _plain(dispatched[entry])  # the vectors beside a pinned matrix count as part of it
        else:
            places[name] = _plain(weight.device)
    return places


def _plain(place: Place) -> Place:
    """As "auto" spells it: a GPU's index, or a name such as "cpu"."""
    if isinstance(place, int) or place == "disk":
        return place
    device = torch.device(place)
    if device.type in ("cpu", "mps", "meta"):
        return device.type
    return torch.empty(0, device=device).device.index if device.index is None else device.index


def _is_same(written: Place, place: Place) -> bool:
    # On Apple's GPU, 0 is another name for "mps".
    return _plain(written) == place or (written, place) == (0, "mps")
