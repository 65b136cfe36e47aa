"""Mends what accelerate's dispatch leaves at odds: a hook that aims at one device, and weights that are on another."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .hooks import device_hook, hook_device, offloads, own_tensors


def place_bare_weights(model: nn.Module, device_map: Mapping[str, Any]) -> None:
    """Moves the weights that `device_map` names directly: accelerate looks for its entries among modules only."""
    from accelerate.utils import set_module_tensor_to_device

    # A tied weight is listed under its first name only, so the tie survives.
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if device_map.get(name, "cpu") not in ("cpu", "disk") and tensor.device.type == "cpu":
            set_module_tensor_to_device(model, name, device_map[name])


def aim_hooks_at_weights(module: nn.Module) -> set[torch.device]:
    """
    Makes each module compute where its weights are, and returns the devices that `module` computes on.

    The two differ for tied weights that a map puts apart, which end up together on one of the devices, and below an
    entry that lies inside another entry.
    """
    hook = device_hook(module)
    own = sorted((tensor for tensor in own_tensors(module) if not tensor.is_meta), key=torch.numel)
    devices = {hook_device(hook)} if offloads(module) else {tensor.device for tensor in own}
    for child in module.children():
        devices |= aim_hooks_at_weights(child)

    if hook is not None and not offloads(module) and (own or len(devices) == 1):
        device = own[-1].device if own else next(iter(devices))
        if device.type != "cpu" and device != hook_device(hook):
            hook.execution_device = device
    return devices
