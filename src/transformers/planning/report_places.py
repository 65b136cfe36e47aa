"""What a loaded model has on each GPU, in pinned RAM, in other RAM and on disk."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..placement.blocks import ancestry, entry_for, routed_experts_in
from ..placement.cpu_packs import packs_of
from ..placement.formats.wrappers import largest_inner_tensor
from ..placement.offload.disk import is_on_disk
from ..placement.offload.pinned import is_pinned
from ..placement.places import Place, canonical
from ..placement.relocation import weights_of
from .memory import held_by_expert_caches


PINNED = "pinned"
STORES = (PINNED, "cpu", "disk")


def place_rows(model: nn.Module) -> list[dict[str, Any]]:
    """A row for each place that holds anything, with the GPUs first."""
    sizes: Counter[Place] = Counter()
    places: dict[str, Place] = {}
    matrices: dict[str, Place] = {}
    for weight in weights_of(model):
        place = _place_of(weight.tensor)
        sizes[place] += weight.size
        if weight.is_weight:
            places |= dict.fromkeys(weight.holders, place)
            if weight.is_large:
                matrices |= dict.fromkeys(weight.holders, place)
    # Pinning leaves vectors on the GPU, and to name them would hide which modules are pinned.
    names = _names_by_place(matrices if PINNED in sizes else places, routed_experts_in(model))
    caches = held_by_expert_caches(model)
    packs = packs_of(model)

    accelerators = sorted((sizes.keys() | caches.keys()) - set(STORES), key=str)
    return [
        {
            "device": place,
            "capacity": _capacity_of(place),
            "weights": sizes[place],
            "expert_cache": caches[place],
            "packed_weights": packs.held_bytes if packs and place == "cpu" else 0,
            "modules": names[place],
        }
        for place in [*accelerators, *filter(sizes.__contains__, STORES)]
    ]


def _place_of(tensor: Tensor) -> Place:
    if is_pinned(tensor):
        return PINNED
    return "disk" if is_on_disk(largest_inner_tensor(tensor)) else canonical(tensor.device)


def _capacity_of(place: Place) -> int | None:
    import psutil  # a dependency of accelerate

    if place in (PINNED, "cpu"):
        return psutil.virtual_memory().total
    if isinstance(place, int) and torch.cuda.is_available():
        return torch.cuda.get_device_properties(place).total_memory
    return None


def _names_by_place(places: dict[str, Place], experts: Mapping[str, nn.Module]) -> dict[Place, list[str]]:
    """The outermost modules whose weights are in one place. As in a plan, experts that lie apart go by their own."""
    places_in: dict[str, set[Place]] = defaultdict(set)
    for name, place in places.items():
        holder = entry_for(name, experts)
        for ancestor in ancestry(name):
            places_in[ancestor].add(place)
            if ancestor == holder:
                break
    names: dict[Place, dict[str, None]] = defaultdict(dict)
    for name, place in places.items():
        outermost = [ancestor for ancestor in ancestry(name) if places_in[ancestor] == {place}][-1]
        names[place][outermost] = None
    return defaultdict(list, {place: list(found) for place, found in names.items()})
