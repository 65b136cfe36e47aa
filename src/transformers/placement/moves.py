"""Takes a loaded model from any placement to any other: `set_device_map`, and what `.to()` does to a placed model."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..utils import logging
from . import formats, targets
from .compaction import return_freed_memory
from .direct_copies import check_pairs
from .dispatch import dispatch, record_map, undispatch, warn_of_cuts
from .expert_cache import attachment
from .hooks import compute_devices, has_offloaded_weights
from .offload import disk, pinned, pinning
from .offload.folders import OwnFolder, own_folder
from .parsed_map import DeviceMap
from .relocation import CPU, Relocation, Weight, weights_of
from .targets import Placement


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


logger = logging.get_logger(__name__)
META = torch.device("meta")


def is_placed(model: nn.Module) -> bool:
    """Whether it is split or offloaded. A split whose hooks were removed does not count."""
    maps = (vars(module).get("hf_device_map") or {} for module in model.modules() if "_hf_hook" in vars(module))
    # Entries are counted, not devices: a tie can bring a split model to one GPU, and it keeps its hooks.
    if any(len(device_map) > 1 for device_map in maps) or has_offloaded_weights(model):
        return True
    return any(
        pinned.is_pinned(weight) or disk.is_on_disk(weight) for weight in chain(model.parameters(), model.buffers())
    )


def set_device_map(
    model: "PreTrainedModel",
    device_map: Any,
    max_memory: Any,
    offload_folder: Any,
    offload_pinned: Any,
    expert_cache: int,
) -> None:
    attachment.release(model)
    weights = weights_of(model)
    device_map = targets.resolved(model, weights, device_map, max_memory, offload_pinned, expert_cache)
    parsed = DeviceMap.of(device_map)
    folder = own_folder(offload_folder, device_map)
    place(model, weights, placement_for(parsed, folder, offload_pinned, expert_cache), device_map)


def placement_for(
    device_map: DeviceMap, folder: OwnFolder | None, offload_pinned: Any, expert_cache: int
) -> Placement:
    """It leaves out what the map has no use for, and says so."""
    pins = bool(offload_pinned) and pinning.can_pin(device_map)
    if expert_cache and not (pins and device_map.has_offloading):
        attachment.warn_of_no_use()
        expert_cache = 0
    elif offload_pinned and not pins:
        pinning.warn_of_no_gpu()
    return Placement(device_map, folder, pins, expert_cache=expert_cache)


def place(model: "PreTrainedModel", weights: list[Weight], placement: Placement, written: dict[str, Any]) -> None:
    """Moves the weights and fits the hooks. `written` is the same map in the user's spelling."""

    def finish() -> None:
        device_map = placement.device_map
        pinning.failures.pop(model, None)
        if placement.pins:
            device_map = pinning.pin_offloaded(model, weights, device_map)
        return_freed_memory(weights)
        undispatch(model)
        if placement.expert_cache:
            attachment.attach(model, placement.device_map, placement.expert_cache)
        dispatch(model, device_map, skip_keys=model._skip_keys_device_placement)
        if len(set(placement.device_map.entries.values())) > 1 or device_map.has_offloading:
            record_map(model, written)
            warn_of_cuts(model, device_map.entries)

    targets.aim(weights, placement)
    whole_or_not_at_all(model, Relocation(weights, placement.folder), finish)


def whole_or_not_at_all(model: nn.Module, relocation: Relocation, finish: Callable[[], None]) -> None:
    """After an error or an interrupt at any point, the weights and the hooks are as they were."""
    attributes = {module: dict(vars(module)) for module in model.modules()}
    pre_hooks = {module: dict(module._forward_pre_hooks) for module in attributes}
    with torch.inference_mode(False):
        try:
            relocation.run()
            finish()
        except BaseException as error:
            for module, before in attributes.items():
                module.__dict__ = before
                module._forward_pre_hooks.clear()  # in place, as the user's handles refer to it
                module._forward_pre_hooks.update(pre_hooks[module])
            relocation.undo(error)
            raise


def before_conversion(model: "PreTrainedModel", convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For `_apply`, which a wrapper's `.to()` reaches too. Gathers a placed model, and returns what is left to do."""
    method = getattr(convert, "__qualname__", "").partition(".<locals>")[0]
    if not is_placed(model):
        if method in ("Module.to", "Module.cuda"):
            _check_the_way(model, convert)
        _move_packed_layers(model, convert)
        return convert
    ends = {convert(torch.empty(0, device=device)).device for device in {CPU, *compute_devices(model)}}
    if len(ends) > 1 or (ends == {CPU} and method not in ("Module.to", "Module.cpu")):
        return _staying_at_home(convert)
    device = ends.pop()
    if method == "Module.to" and device == model.device:
        logger.info("A placed model stays as it is when sent to its own device. `set_device_map` gathers it there.")
        return _staying_at_home(partial(_cast_alone, convert))

    attachment.release(model)
    weights = [] if device.type == "meta" else weights_of(model)
    targets.aim(weights, Placement(DeviceMap.of({"": device})))
    whole_or_not_at_all(model, Relocation(weights, folder=None), partial(undispatch, model))
    return convert


def _check_the_way(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """For a plain model, which may be about to go from one GPU to another."""
    weight = next(model.parameters(), None)
    if weight is not None and weight.is_cuda:
        check_pairs([weight.device, convert(torch.empty(0, device=weight.device)).device])


def _move_packed_layers(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """torch would move their parameters, and leave their scales behind."""
    if not any(map(formats.format_of, model.modules())):
        return
    weights = [weight for weight in weights_of(model) if formats.format_of(weight.holders[weight.name])]
    for weight in weights:
        weight.target = convert(torch.empty(0, device=weight.tensor.device)).device
    moving = [weight for weight in weights if weight.changes_place and _has_values(weight)]
    for weight in moving:
        formats.prepare_to_move(weight.holders[weight.name])
    whole_or_not_at_all(model, Relocation(moving, folder=None), lambda: None)


def _has_values(weight: Weight) -> bool:
    return META not in (weight.origin, weight.target)


def _staying_at_home(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return pinned.staying_pinned(disk.staying_on_disk(convert))


def _cast_alone(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    dtype = convert(torch.empty(0, dtype=tensor.dtype, device=CPU)).dtype
    return tensor if dtype == tensor.dtype else tensor.to(dtype)
