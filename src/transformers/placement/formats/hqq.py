"""HQQ's own layers keep their scales in a dict."""

from typing import Any

import torch
from torch import Tensor, nn

from .base import Format, brought


# `offload_meta=True` keeps this one in RAM.
OFFLOADED_BY_HQQ = "zero_scale"


class Hqq(Format):
    is_replaced_by_a_merge = True

    def packed_tensor(self, module: nn.Module) -> Tensor | None:
        return module._parameters.get("W_q")

    def bring_state(self, module: Any, device: torch.device) -> None:
        module.meta = _on(device, module.meta)
        module.device = device
        if isinstance(vars(module).get("bias"), Tensor):
            module.bias = brought(module.bias, device)

    def complete_merged(self, old: Any, new: Any) -> None:
        if new.bias is None:
            new.bias = old.bias

    def require_savable(self) -> None:
        raise ValueError(
            "`save_pretrained` cannot save HQQ's own layers: `from_pretrained` would give them random weights. Use "
            "HQQ's `AutoHQQHFModel.save_quantized(model, folder)`, and load with its `from_quantized`."
        )


def _on(device: torch.device, value: Any) -> Any:
    """New dicts, so that a shallow copy of the layer shares none with it."""
    if isinstance(value, dict):
        return {name: item if name == OFFLOADED_BY_HQQ else _on(device, item) for name, item in value.items()}
    return brought(value, device) if isinstance(value, Tensor) else value
