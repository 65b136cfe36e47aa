"""Where each weight of a loaded model belongs under a device map: where loading with that map would put it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from . import formats
from .automatic_maps import usable
from .blocks import OFFLOADED
from .expert_cache.sizing import map_with_room
from .offload.folders import OwnFolder
from .parsed_map import DeviceMap, Place
from .quantized_loading import map_for_checks
from .relocation import CPU, Weight


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


@dataclass(frozen=True)
class Placement:
    """A device map, and how its offloading is done."""

    device_map: DeviceMap
    folder: OwnFolder | None = None
    pins: bool = False
    offloads_buffers: bool = False
    # In bytes
    expert_cache: int = 0


def resolved(
    model: "PreTrainedModel",
    weights: list[Weight],
    device_map: Any,
    max_memory: Any,
    offload_pinned: Any,
    expert_cache: int,
) -> Any:
    """The map that `from_pretrained` would load with. It raises all that it can before anything moves."""
    from ..integrations.accelerate import check_and_set_device_map

    if any(hasattr(weight.tensor, "device_mesh") for weight in weights):
        raise ValueError("A model that is sharded over ranks cannot take a device map.")
    device_map = check_and_set_device_map(device_map) or {"": "cpu"}
    if not isinstance(device_map, (str, dict)):
        raise ValueError(
            f"`device_map` must be a device, a strategy such as 'auto', or a dict, but is {device_map!r}."
        )
    quantizer = getattr(model, "hf_quantizer", None)
    if isinstance(device_map, str):
        max_memory = dict(max_memory) if max_memory is not None else usable(free_memory(weights), device_map)
    # The weights have their quantized sizes by now.
    free = free_memory(weights) if expert_cache else None
    device_map = map_with_room(model, device_map, max_memory, None, False, expert_cache, free)
    seen_map = map_for_checks(device_map, offload_pinned, quantizer)
    if quantizer is not None:
        quantizer.validate_environment(device_map=seen_map)
    return device_map


def free_memory(weights: list[Weight]) -> dict[Any, int]:
    """What "auto" would see if these weights were not loaded. Memory that torch has cached counts as free."""
    from ..integrations.accelerate import get_max_memory

    memory = get_max_memory()
    for weight in weights:
        if isinstance(weight.origin, torch.device) and weight.origin.type != "meta":
            key = weight.origin.index if weight.origin.index in memory else weight.origin.type
            memory[key] += weight.size
    return {key: int(size) for key, size in memory.items()}


def device_of(place: Place) -> torch.device:
    return torch.empty(0, device=place).device


def aim(weights: list[Weight], placement: Placement) -> None:
    """Sets the target of each weight, or raises if it cannot go there."""
    for weight in weights:
        place = _place_of(weight, placement)
        if weight.tensor.is_meta and place != "meta":
            raise ValueError(f"The model cannot be moved: `{weight.name}` is on the meta device, and has no values.")
        if needs_accelerates_hooks(weight, placement):
            raise ValueError(f"`{weight.name}` is of a format that hooks cannot offload. Pass `offload_pinned=True`.")
        weight.target = "disk" if place == "disk" else device_of(place)
        weight.stays_pinned = place == "cpu" and placement.pins and weight.is_large
        if weight.changes_place:
            formats.prepare_to_move(weight.holders[weight.name])


def needs_accelerates_hooks(weight: Weight, placement: Placement) -> bool:
    """Whether it would be copied for each call, and is of a class that we have no adapter for."""
    place = placement.device_map.home_of(weight.holders)
    is_copied = place == "disk" or (place == "cpu" and placement.device_map.main != "cpu" and not placement.pins)
    return is_copied and not weight.is_of_a_known_class


def _place_of(weight: Weight, placement: Placement) -> Place:
    device_map = placement.device_map
    place = device_map.home_of(weight.holders)
    if place is None:
        return CPU.type
    if place not in OFFLOADED or weight.is_weight or weight.name in device_map.entries:
        return place
    return place if placement.offloads_buffers and weight.is_saved else device_map.main
