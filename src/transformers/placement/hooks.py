"""Reads from accelerate's hooks where a module computes."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn


def device_hook(module: nn.Module) -> Any:
    """The hook that moves the inputs of `module`, if it has one."""
    pending = [vars(module).get("_hf_hook")]
    while pending:
        hook = pending.pop()
        if getattr(hook, "execution_device", None) is not None:
            return hook
        pending += getattr(hook, "hooks", ())
    return None


def hook_device(hook: Any) -> torch.device:
    # An empty tensor resolves every spelling: 0, "cuda", "cuda:0".
    return torch.empty(0, device=hook.execution_device).device


def offloads(module: nn.Module) -> bool:
    return getattr(device_hook(module), "offload", False)


def models_in(model: nn.Module) -> list[nn.Module]:
    """Each `PreTrainedModel` among `model` and its parts."""
    return [module for module in model.modules() if hasattr(module, "base_model_prefix")]


def own_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    return chain(module.parameters(recurse=False), module.buffers(recurse=False))


def offload_device(model: nn.Module) -> torch.device:
    """Where the first offloaded weight of `model` is loaded to be used, or `meta` if the weights are just missing."""
    module = next(filter(offloads, model.modules()), None)
    return torch.device("meta") if module is None else hook_device(device_hook(module))


def compute_devices(model: nn.Module) -> set[torch.device]:
    hooks = filter(None, map(device_hook, model.modules()))
    return {*map(hook_device, hooks), *(weight.device for weight in model.parameters() if not weight.is_meta)}


def execution_device(module: nn.Module) -> torch.device:
    """Where the first weight of `module` is used."""
    device = next(module.parameters()).device
    return offload_device(module) if device.type == "meta" else device
