"""The last step of `from_pretrained` under a map that offloads: real tensors for what the loader left on disk."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..integrations.fsdp import is_fsdp_enabled
from . import moves, targets
from .blocks import tied_groups
from .offload import disk
from .offload.folders import OwnFolder
from .parsed_map import DeviceMap
from .relocation import weights_of


def offload_loaded(
    model: nn.Module,
    load_config: Any,
    index: Mapping[str, Any] | None,
    offload_pinned: bool = False,
    expert_cache: int = 0,
) -> bool:
    """Returns whether it has placed the model. What it leaves is upstream's to dispatch."""
    device_map = DeviceMap.of(load_config.device_map or {"": "cpu"})
    folder = load_config.disk_offload_folder if "disk" in device_map.entries.values() else None
    placement = moves.placement_for(device_map, folder, offload_pinned, expert_cache)
    placement = replace(placement, offloads_buffers=load_config.offload_buffers)
    if not device_map.has_offloading or is_fsdp_enabled():
        return False
    if not placement.pins and any(targets.needs_accelerates_hooks(weight, placement) for weight in weights_of(model)):
        return False

    if index and folder is not None:
        files = disk.Files(index, folder)
        give_values(model, lambda name: files.mapped(name) if name in index else None, folder)
    weights = weights_of(model)
    for weight in weights:
        weight.leaves_its_file = not placement.pins
    moves.place(model, weights, placement, load_config.device_map)
    return True


def give_values(model: nn.Module, values_of: Callable[[str], Tensor | None], folder: OwnFolder | None) -> None:
    """Puts a real tensor in the place of each one on `meta` for which `values_of` has values."""
    tied_names = {name: group for group in tied_groups(model) for name in group}
    filled: dict[str, Tensor] = {}
    for weight in weights_of(model):
        if not weight.tensor.is_meta:
            filled |= dict.fromkeys(weight.holders, weight.tensor)
            continue
        values = next((found for found in map(values_of, weight.holders) if found is not None), None)
        if values is None:
            continue
        if values.dtype != weight.tensor.dtype:
            was_on_disk = disk.is_on_disk(values)
            values = values.to(weight.tensor.dtype)
            if was_on_disk and folder is not None:
                values = disk.written(values, weight.name, folder)
        if isinstance(weight.tensor, nn.Parameter):
            values = nn.Parameter(values, weight.tensor.requires_grad)
        vars(values).update(vars(weight.tensor))
        weight.hold(values)
        filled |= dict.fromkeys(weight.holders, values)

    # A checkpoint has one side of a tie, and accelerate's loader unties the other.
    for weight in weights_of(model):
        partners = [filled[name] for name in tied_names.get(weight.name, ()) if name in filled]
        if weight.tensor.is_meta and partners:
            weight.hold(partners[0])
