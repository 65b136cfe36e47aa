"""The caller's main input owns the loop device: sequences, scores, processors, stop rules and results live there."""

from typing import Any

import torch

from ..placement.call_record import current_record
from ..placement.direct_copies import check_pairs


def gather_on_loop_device(
    inputs_tensor: torch.Tensor, model_kwargs: dict[str, Any], is_encoder_decoder: bool
) -> tuple[torch.Tensor, dict[str, Any]]:
    """Moves ids, masks, positions and sizes to the loop device. Features stay, as only the model reads them."""
    # Ids that come with embeddings or pixels are the sequence that grows.
    input_ids = None if is_encoder_decoder else model_kwargs.get("input_ids")
    main_input = inputs_tensor if input_ids is None else input_ids
    device = main_input.device
    current_record().input_shape = tuple(main_input.shape)
    check_pairs(value.device for value in (inputs_tensor, *model_kwargs.values()) if isinstance(value, torch.Tensor))
    for name, value in model_kwargs.items():
        if isinstance(value, torch.Tensor) and (not value.is_floating_point() or name.endswith("mask")):
            model_kwargs[name] = value.to(device)
    return inputs_tensor.to(device), model_kwargs
