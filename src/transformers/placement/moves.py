"""Takes a loaded model from any placement to any other: `set_device_map`, and what `.to()` does to a placed model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..utils import logging
from . import targets
from .compaction import return_freed_memory
from .dispatch import undispatch
from .hooks import compute_devices, offloads
from .inputs import take_inputs_from_any_device
from .offload import pinned
from .offload.adoption import adopt
from .offload.folders import own_folder
from .offload.stand_ins import StandIn
from .planned_maps import unpacked
from .relocation import CPU, Weight, relocating, weights_of


logger = logging.get_logger(__name__)


def is_placed(model: nn.Module) -> bool:
    """Whether it is split or offloaded. A map whose hooks were removed does not count."""
    maps = (vars(module).get("hf_device_map") or {} for module in model.modules() if "_hf_hook" in vars(module))
    # Entries are counted, not devices: a tie can bring a split model to one GPU, and it keeps its hooks.
    is_split = any(len(device_map) > 1 for device_map in maps)
    return is_split or any(map(offloads, model.modules())) or any(map(pinned.is_pinned, model.parameters()))


def before_conversion(model: Any, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For `_apply`, which a wrapper's `.to()` reaches too. Gathers a placed model, and returns what is left to do."""
    if not is_placed(model):
        return convert
    adopt(model)
    method = getattr(convert, "__qualname__", "").partition(".<locals>")[0]
    ends = {convert(torch.empty(0, device=device)).device for device in {CPU, *compute_devices(model)}}
    if len(ends) > 1 or (ends == {CPU} and method not in ("Module.to", "Module.cpu")):
        return convert
    device = ends.pop()
    if method == "Module.to" and device == model.device:
        logger.info("A placed model stays as it is when sent to its own device. `set_device_map` gathers it there.")
        return partial(_cast_alone, convert)
    if device.type != "meta":
        weights = weights_of(model)
        for weight in weights:
            weight.target = device
        with relocating(weights, folder=None):
            pass
    undispatch(model)
    return convert


def _cast_alone(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    dtype = convert(torch.empty(0, dtype=tensor.dtype, device=CPU)).dtype
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def set_device_map(model: Any, device_map: Any, max_memory: Any, offload_folder: Any, offload_pinned: Any) -> None:
    from ..integrations.accelerate import accelerate_dispatch

    device_map, offload_pinned = unpacked(device_map, offload_pinned)
    adopt(model)
    weights = weights_of(model)
    device_map = targets.resolved(model, weights, device_map, max_memory, offload_pinned)
    seen_map = pinned.as_the_model_sees(device_map, offload_pinned)
    main = targets.main_device(seen_map)
    unlisted = {weight: targets.aim(model, weight, device_map, seen_map, main) for weight in weights}
    folder = own_folder(offload_folder, device_map)

    with relocating(weights, folder):
        if offload_pinned:
            with _without(unlisted):
                device_map = pinned.pin_offloaded(model, device_map)
        return_freed_memory(weights)
    undispatch(model)
    if len(set(device_map.values())) == 1 and "disk" not in device_map.values():
        return take_inputs_from_any_device(model)

    originals = {}
    index: dict[str, Any] = {}
    for weight in weights:
        originals[weight] = weight.original if weight.tensor.is_meta else weight.tensor
        if weight.target == "disk":  # as the loader leaves it
            index |= dict.fromkeys(weight.holders, weight.file)
            weight.hold(nn.Parameter(weight.tensor.detach().to("meta"), weight.tensor.requires_grad))
    with _without(unlisted):
        accelerate_dispatch(model, getattr(model, "hf_quantizer", None), device_map, folder, index or None, False)
    model.hf_device_map = model.hf_device_map  # fits the hooks and the net to all weights
    for weight, original in originals.items():
        if isinstance(now := model.get_parameter_or_buffer(weight.name), StandIn):
            now.source.original = original


@contextmanager
def _without(unlisted: dict[Weight, list[str]]) -> Iterator[None]:
    for weight, names in unlisted.items():
        weight.hold(None, names)
    try:
        yield
    finally:
        for weight, names in unlisted.items():
            weight.hold(weight.tensor, names)
