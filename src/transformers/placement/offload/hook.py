"""The hook of the models that we dispatch ourselves. This module needs accelerate."""

from typing import Any

import torch
from accelerate import hooks
from torch import nn

from ..relocation import Weight
from .calls import fetch_in_forward


class AlignDevicesHook(hooks.AlignDevicesHook):
    """
    Moves a module's inputs, and leaves its weights where they are. `offload` is false, so other libraries take the
    module for a plain one. PEFT and bitsandbytes rebuild a hook from its class's name, so that is accelerate's.
    """

    # Whether the module reads weights in RAM or on disk, and computes on a GPU.
    fetches = False
    # Whether it is, or lies in, a module that holds a layer's experts.
    is_in_experts = False
    # Whether its class is among accelerate's `preload_module_classes`.
    preloads = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # After `cpu_offload` or `disk_offload`: by its name, a tensor's device without this hook and with it.
        self.moved: dict[str, tuple[torch.device, torch.device]] = {}

    def init_hook(self, module: nn.Module) -> nn.Module:
        _send(module, {name: with_hook for name, (_, with_hook) in self.moved.items()})
        self.fit(module)
        return module

    def detach_hook(self, module: nn.Module) -> nn.Module:
        _send(module, {name: without_hook for name, (without_hook, _) in self.moved.items()})
        return module

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.fit(module)  # `kernelize` replaces the forward below the hook
        return super().pre_forward(module, *args, **kwargs)

    def fit(self, module: nn.Module) -> None:
        if self.fetches:
            fetch_in_forward(module)


def _send(module: nn.Module, devices: dict[str, torch.device]) -> None:
    for name, device in devices.items():
        if module._parameters.get(name) is not None:
            weight = module.get_parameter(name)
            if weight.device != device:
                Weight(name, weight).send(device)
        elif module._buffers.get(name) is not None:
            module._buffers[name] = module.get_buffer(name).to(device)
