"""Gives the offloaded experts of a model their caches, and takes them off again."""

import functools
from typing import Any

import torch
from torch import nn

from ...utils import logging
from ..hooks import EXPERT_CACHE
from ..offload.watching import note_change, stop_watching
from ..parsed_map import DeviceMap
from ..refusals import No
from .base import LayerCache, cache_of
from .layers import ExpertLayer, classes_left_out, expert_layers, experts_among, offloaded_layers
from .separate import PartCache, SeparateExperts, large_tensors_of
from .sizing import slot_counts
from .turns import Turns


logger = logging.get_logger(__name__)


def attach(model: nn.Module, device_map: DeviceMap, size: int) -> None:
    """For a model whose weights are in place, and which has no device hooks yet."""
    layers = offloaded_layers(expert_layers(model), device_map)
    if classes := classes_left_out(model, layers, device_map):
        logger.warning(
            f"`expert_cache` leaves out the experts in {', '.join(sorted(classes))}: it does not know their layout. "
            "Put them on the GPU where there is room, or leave them to pinning."
        )
    elif not layers:
        warn_of_no_use()
    turns = Turns(torch.device("cuda", int(device_map.main)))
    for layer, slots in zip(layers, slot_counts(layers, size)):
        if layer.cache_class is None:
            _attach_to_separate(model, layer, slots, turns)
        else:
            _attach(layer.module, layer.cache_class(turns, slots * layer.expert_size))

    if no := why_the_host_waits(model):
        logger.warning_once(f"The host manages the cache of experts, so steps are not replayed: {no}")


def warn_of_no_use() -> None:
    logger.warning(
        "`expert_cache` is ignored: the device map offloads no experts from a CUDA GPU. Leave it out, or pass "
        '`device_map="planned"`, which uses a cache where that helps.'
    )


def caches_in(model: nn.Module) -> dict[nn.Module, LayerCache]:
    return {module: cache for module in model.modules() if (cache := cache_of(module)) is not None}


def why_the_host_waits(model: nn.Module) -> No | None:
    """It makes the slots, if they are not there yet."""
    reasons = [cache.why_the_host_waits(module) for module, cache in caches_in(model).items()]
    return next(filter(None, reasons), None)


def release(model: nn.Module) -> None:
    """Frees the slots, and leaves plain weights. If the caches stay, the next pass undoes both."""
    for module, cache in caches_in(model).items():
        _release(module, cache)


def _release(module: nn.Module, cache: LayerCache) -> None:
    with cache.turns.take():
        cache.release()
        for weight in module.parameters():
            stop_watching(weight)
        note_change()


def detach_from_other_gpus(model: nn.Module) -> None:
    """After accelerate's dispatch, which moves weights and knows no cache."""
    for module, cache in caches_in(model).items():
        if any(weight.is_cuda and weight.device != cache.turns.gpu for weight in module.parameters()):
            _release(module, cache)
            del vars(module)[EXPERT_CACHE]


def detach(model: nn.Module) -> None:
    """For a model that has no device hooks any more."""
    release(model)
    for module in model.modules():
        vars(module).pop(EXPERT_CACHE, None)
        if getattr(vars(module).get("forward"), "func", None) is _forward_through_cache:
            del module.forward
        for key, hook in list(module._forward_pre_hooks.items()):
            if isinstance(getattr(hook, "__self__", None), SeparateExperts):
                del module._forward_pre_hooks[key]


def _attach_to_separate(model: nn.Module, layer: ExpertLayer, slots: int, turns: Turns) -> None:
    experts = SeparateExperts(layer.experts, layer.top_k, slots, layer.expert_size)
    model.get_submodule(layer.path.rpartition(".")[0]).register_forward_pre_hook(experts.note_pass)
    for number, expert in enumerate(experts_among(layer.module)):
        for path, part in expert.named_modules():
            if large_tensors_of(part):
                _attach(part, PartCache(turns, experts, number, path))


def _attach(module: nn.Module, cache: LayerCache) -> None:
    """The `forward` of upstream's interface asks for the cache by itself."""
    if "has_gate" not in vars(module):
        if "forward" in vars(module):  # the user's own, which would not run on a view
            return
        module.forward = functools.update_wrapper(functools.partial(_forward_through_cache, module), module.forward)
    vars(module)[EXPERT_CACHE] = cache


def _forward_through_cache(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward, cache = type(module).forward, cache_of(module)
    return forward(module, *args, **kwargs) if cache is None else cache.call(forward, module, *args, **kwargs)
