"""Reads from accelerate's hooks where a module computes."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Protocol

import torch
from torch import nn


# The attribute of a module whose experts are cached. Upstream's `use_experts_implementation` knows it too.
EXPERT_CACHE = "_expert_cache"


class Hooked(Protocol):
    """What accelerate's `add_hook_to_module` adds to a module."""

    _hf_hook: Any
    _old_forward: Callable[..., Any]


def hooks_in(hook: Any) -> list[Any]:
    """`hook` itself, or those that it runs in sequence."""
    if hook is None:
        return []
    if not hasattr(hook, "hooks"):
        return [hook]
    return [single for each in hook.hooks for single in hooks_in(each)]


def device_hook(module: nn.Module) -> Any:
    """The hook that moves the inputs of `module`, if it has one."""
    for hook in reversed(hooks_in(vars(module).get("_hf_hook"))):
        if getattr(hook, "execution_device", None) is not None:
            return hook
    return None


def hook_device(hook: Any) -> torch.device:
    # An empty tensor resolves every spelling: 0, "cuda", "cuda:0".
    return torch.empty(0, device=hook.execution_device).device


def offloads(module: nn.Module) -> bool:
    """Whether its own weights are copied to a GPU for each call: by our hook, or if quantized by accelerate's."""
    hook = device_hook(module)
    return getattr(hook, "fetches", False) or getattr(hook, "offload", False)


def has_offloaded_weights(model: nn.Module) -> bool:
    return any(map(offloads, model.modules()))


def models_in(model: nn.Module) -> list[nn.Module]:
    """Each `PreTrainedModel` among `model` and its parts."""
    return [module for module in model.modules() if is_model(module)]


def is_model(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def own_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    return chain(module.parameters(recurse=False), module.buffers(recurse=False))


def compute_devices(model: nn.Module) -> set[torch.device]:
    hooks = filter(None, map(device_hook, model.modules()))
    devices = {*map(hook_device, hooks), *(weight.device for weight in model.parameters() if not weight.is_meta)}
    if has_offloaded_weights(model):
        return {device for device in devices if device.type != "cpu"} or devices
    return devices


def execution_device(module: nn.Module) -> torch.device:
    """Where the first weight of `module` is used."""
    weight = next(module.parameters())
    if weight.device.type not in ("cpu", "meta") or torch.compiler.is_compiling():
        return weight.device
    for part in module.modules():
        if "_hf_hook" in vars(part) and offloads(part):
            return hook_device(device_hook(part))
        if any(own is weight for own in part._parameters.values()):
            break
    return weight.device
