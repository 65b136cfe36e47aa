"""`offload_pinned=True`: what the map puts on the CPU stays in locked RAM, and the model takes it to be on the GPU."""

import weakref
from typing import Any

import torch
from torch import nn

from ...utils import logging
from ..device_maps import parse_device
from ..formats.wrappers import largest_inner_tensor
from ..parsed_map import DeviceMap
from ..ram import bytes_in_files
from ..refusals import No, first_line
from ..relocation import CPU, Weight
from .pages import require_ram


# Users silence or catch these messages by this name.
logger = logging.get_logger(f"{__package__}.pinned")

ALLOW_LOCKING = "Free some RAM or quantize the model, and check `ulimit -l` and the limits of your container"
# Why a model that was to be pinned is not
failures: "weakref.WeakKeyDictionary[nn.Module, No]" = weakref.WeakKeyDictionary()


def as_the_model_sees(device_map: Any, offload_pinned: Any) -> Any:
    """The map once its weights are pinned, or the same one if none will be."""
    if offload_pinned not in (True, False, None):
        raise ValueError(f"`offload_pinned` must be True or False, but is {offload_pinned!r}.")
    if not offload_pinned or not isinstance(device_map, dict):
        return device_map
    devices = {name: parse_device(device, f"The device map entry {name!r}") for name, device in device_map.items()}
    parsed = DeviceMap.of(devices)
    return dict(once_pinned(parsed).entries) if can_pin(parsed) else device_map


def can_pin(device_map: DeviceMap) -> bool:
    return isinstance(device_map.main, int) and torch.cuda.is_available()


def once_pinned(device_map: DeviceMap) -> DeviceMap:
    entries = {name: device_map.main if place == "cpu" else place for name, place in device_map.entries.items()}
    return DeviceMap.of(entries, device_map.main)


def warn_of_no_gpu() -> None:
    logger.warning("`offload_pinned` is ignored: the device map has no CUDA GPU. Add one, or leave it out.")


def pin_offloaded(model: nn.Module, weights: list[Weight], device_map: DeviceMap) -> DeviceMap:
    """For weights that are at their targets. Returns the map to dispatch by: the same one, if hooks have to do."""
    gpu = torch.device("cuda", int(device_map.main))
    in_ram = [weight for weight in weights if weight.target == CPU and device_map.home_of(weight.holders) == "cpu"]
    large = [weight for weight in in_ram if weight.is_large]
    try:
        # The others make room for their copies as they go.
        require_ram(bytes_in_files([largest_inner_tensor(each.tensor) for each in large if each.tensor.is_cpu]))
        for weight in logging.tqdm(large, desc="Pinning weights"):
            weight.pin(gpu)
    except (RuntimeError, OSError) as error:
        failures[model] = _unpin(large, error)
        return device_map
    for weight in in_ram:
        if not weight.is_large:
            weight.send(gpu)
    return once_pinned(device_map)


def _unpin(weights: list[Weight], error: Exception) -> No:
    for weight in weights:
        if not weight.tensor.is_cpu:
            weight.send(CPU)
    if not all(weight.is_of_a_known_class for weight in weights):
        raise RuntimeError(f"RAM could not be locked, and hooks cannot offload this format: {error}") from error
    no = No(f"RAM could not be locked ({first_line(error)})", ALLOW_LOCKING)
    logger.warning(f"`offload_pinned` is ignored, and hooks copy the weights: {no}")
    return no
