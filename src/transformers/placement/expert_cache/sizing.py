"""Checks `expert_cache` before any weight loads or moves, and shares it out among the layers."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..automatic_maps import usable
from ..offload.pinning import can_pin
from ..parsed_map import DeviceMap
from ..sizes import format_size, parse_size
from .layers import ExpertLayer, expert_layers, offloaded_layers


def cache_size(expert_cache: Any) -> int:
    """In bytes, and 0 for no cache."""
    try:
        return 0 if expert_cache is None else parse_size(expert_cache)
    except ValueError as error:
        raise ValueError(f"`expert_cache`: {error}") from None


def smallest_size(layers: list[ExpertLayer]) -> int:
    """The bytes of one token's experts."""
    return sum(layer.top_k * layer.expert_size for layer in layers)


def slot_counts(layers: list[ExpertLayer], size: int) -> list[int]:
    """Each layer has one token's experts. What is left goes round, a slot at a time."""
    counts = [layer.top_k for layer in layers]
    left = size - smallest_size(layers)
    if left < 0:
        return [size // sum(layer.expert_size for layer in layers)] * len(layers)
    for _ in range(max((layer.experts for layer in layers), default=0)):
        for index, layer in enumerate(layers):
            if counts[index] < layer.experts and layer.expert_size <= left:
                counts[index] += 1
                left -= layer.expert_size
    return counts


def map_with_room(
    model: nn.Module,
    device_map: Any,
    max_memory: Mapping[Any, Any] | None,
    quantizer: Any,
    offload_pinned: bool,
    size: int,
    free: Mapping[Any, int] | None = None,
) -> Any:
    """
    Upstream's `_get_device_map`, for a model with a cache of `size` bytes. It raises if there is no room for that.

    `free` has the bytes that each device would have without the model. By default, those that it has now.
    """
    from ...integrations.accelerate import _get_device_map, get_max_memory

    resolved = _get_device_map(model, device_map, max_memory, quantizer, offload_pinned)
    if not size or not resolved or not can_pin(DeviceMap.of(resolved)):
        return resolved
    layers = expert_layers(model, quantizer)
    if not offloaded_layers(layers, DeviceMap.of(resolved)):
        return resolved

    free = free or get_max_memory()
    gpu = DeviceMap.of(resolved).main
    if isinstance(device_map, str):
        budgets = usable(dict(free), device_map) if max_memory is None else get_max_memory(dict(max_memory))
        _require_room(size, budgets[gpu], gpu)
        budgets[gpu] -= size
        resolved = _get_device_map(model, device_map, budgets, quantizer, offload_pinned)

    parsed = DeviceMap.of(resolved)
    require_one_token(size, offloaded_layers(layers, parsed))
    if parsed.main == "cpu":
        raise ValueError(f"`expert_cache` is {format_size(size)}, which leaves no room for a layer on GPU {gpu}.")
    _require_room(size, free[parsed.main] - _resident_bytes(model, parsed, quantizer), parsed.main)
    return resolved


def require_one_token(size: int, layers: list[ExpertLayer]) -> None:
    if size < (smallest := smallest_size(layers)):
        raise ValueError(
            f"`expert_cache` is {format_size(size)}, which is too small: one token's experts in the {len(layers)} "
            f"offloaded layers take {format_size(smallest)}. Give it at least {smallest} bytes."
        )


def _require_room(size: int, room: int, gpu: Any) -> None:
    if size > room:
        raise ValueError(
            f"`expert_cache` is {format_size(size)}, but GPU {gpu} has only {format_size(max(room, 0))} free beside "
            "the model's weights. Give it less, or let `plan_placement` choose the size."
        )


def _resident_bytes(model: nn.Module, device_map: DeviceMap, quantizer: Any) -> int:
    """Those on the main GPU."""
    from ...integrations.accelerate import compute_module_sizes

    sizes, _ = compute_module_sizes(model, quantizer, only_modules=False)
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    return int(sum(sizes[name] for name in names if device_map.place_of(name) == device_map.main))
