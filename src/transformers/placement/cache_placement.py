"""Lets a cache that was filled under one placement be continued under another."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..cache_utils import Cache, EncoderDecoderCache
from ..pytorch_utils import move_to_device
from .captures import synchronize
from .hooks import execution_device


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


def move_cache_to_layers(model: "PreTrainedModel", cache: Any) -> None:
    """Moves each layer of `cache`, in place, to where its layer of `model` computes."""
    if isinstance(cache, EncoderDecoderCache):
        move_cache_to_layers(model, cache.self_attention_cache)
        move_cache_to_layers(model, cache.cross_attention_cache)
    elif isinstance(cache, Cache):
        is_split = hasattr(model, "_hf_hook")
        devices = _layer_devices(model.get_decoder()) if is_split else dict.fromkeys(range(len(cache)), model.device)
        for index, layer in enumerate(getattr(cache, "layers", ())):
            if index in devices and getattr(layer, "device", None) not in (None, devices[index]):
                if cache.offloading:  # its copies to and from the CPU do not block
                    synchronize(layer.device)
                move_layer(layer, devices[index])
                if cache.offloading and index > 0:
                    cache.offload(index, cache.only_non_sliding)


def _layer_devices(decoder: nn.Module) -> dict[int, torch.device]:
    """A module that has a `layer_idx` is a layer, or its attention. The innermost one writes the cache."""
    layers: dict[int, nn.Module] = {}
    for module in decoder.modules():
        index = getattr(module, "layer_idx", None)
        if isinstance(index, int) and next(module.parameters(), None) is not None:
            if index not in layers or module in layers[index].modules():
                layers[index] = module
    return {index: execution_device(module) for index, module in layers.items()}


def move_layer(layer: Any, device: torch.device) -> None:
    for name, value in vars(layer).items():
        if isinstance(value, torch.Tensor) or type(value) in (dict, list, tuple):
            setattr(layer, name, move_to_device(value, device))
    layer.device = device
