"""Weights own the compute device. Tensors cross to it from the loop device at a model call, and nowhere else."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from ..placement.hooks import execution_device
from ..placement.nested_tensors import moved


def move_inputs(module: Callable[..., Any], inputs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments for a call of `module`, on its device. A plain callable gets them as they are."""
    weight = next(module.parameters(), None) if hasattr(module, "parameters") else None
    if weight is None:
        return inputs
    device = weight.device
    # The hooks of an offloaded model move the inputs, and send the outputs back.
    if device.type == "meta" or (device.type == "cpu" and execution_device(cast(nn.Module, module)) != device):
        return inputs
    return {name: moved(value, device) for name, value in inputs.items()}


def sent(ids: torch.Tensor, device: torch.device) -> torch.Tensor:
    """For a few ids. A plain upload would make the host wait for all that the GPU has still to do."""
    if ids.device == device:
        return ids
    is_upload = ids.device.type == "cpu" and device.type == "cuda"
    return ids.pin_memory().to(device, non_blocking=True) if is_upload else ids.to(device)


def as_column(values: list[Any], device: torch.device) -> torch.Tensor:
    """One value per row, as `[batch, 1]`."""
    if len(values) == 1:  # a fill is cheaper than an upload
        return torch.full((1, 1), values[0], device=device)
    return sent(torch.tensor([[value] for value in values], device="cpu"), device)


def move_encoder_inputs(model: nn.Module, encoder: nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
    """In a dispatched model the first weight need not be the first to run, so the hooks decide."""
    return inputs if hasattr(model, "_hf_hook") else move_inputs(encoder, inputs)
