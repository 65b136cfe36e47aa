"""
The device rule of `generate()`.

The caller's main input owns the loop device: sequences, scores, processors, stop rules and results live there. Weights
own the compute device. Tensors cross at a model call, and nowhere else.
"""

from typing import Any

import torch
from torch import nn

from ..pytorch_utils import move_to_device


def gather_on_loop_device(
    inputs_tensor: torch.Tensor, model_kwargs: dict[str, Any], is_encoder_decoder: bool
) -> tuple[torch.Tensor, dict[str, Any]]:
    """Moves ids, masks, positions and sizes to the loop device. Features stay, as only the model reads them."""
    # Ids that come with embeddings or pixels are the sequence that grows.
    input_ids = None if is_encoder_decoder else model_kwargs.get("input_ids")
    device = (inputs_tensor if input_ids is None else input_ids).device
    for name, value in model_kwargs.items():
        if isinstance(value, torch.Tensor) and (not value.is_floating_point() or name.endswith("mask")):
            model_kwargs[name] = value.to(device)
    return inputs_tensor.to(device), model_kwargs


def move_inputs(module: nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments for a call of `module`, on its device."""
    device = next(module.parameters()).device
    if device.type == "meta":  # offloaded: its hooks move the inputs, and send the outputs back
        return inputs
    return {name: moved(value, device) for name, value in inputs.items()}


def moved(value: Any, device: torch.device) -> Any:
    """`value` itself, unless a tensor in it has to move."""
    return move_to_device(value, device) if _is_elsewhere(value, device) else value


def move_encoder_inputs(model: nn.Module, encoder: nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
    """In a dispatched model the first weight need not be the first to run, so the hooks decide."""
    return inputs if hasattr(model, "_hf_hook") else move_inputs(encoder, inputs)


def _is_elsewhere(value: Any, device: torch.device) -> bool:
    if isinstance(value, torch.Tensor):
        return value.device != device
    if isinstance(value, (dict, list, tuple)):
        return any(_is_elsewhere(item, device) for item in (value.values() if isinstance(value, dict) else value))
    return False
