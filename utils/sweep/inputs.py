"""Seeded inputs for a tiny model, with real images or audio where it takes them."""

import inspect
from typing import Any

import torch
from torch import Tensor

from sweep.media import media_inputs, placeholder_ids
from transformers import PreTrainedModel


TEXT_IDS = [21, 22, 23, 24, 25, 26]

# Multimodal model types that are given text alone, and why.
TEXT_ONLY: dict[str, str] = {}


def generation_inputs(model: PreTrainedModel) -> dict[str, Tensor]:
    """Call this while `model` is on the CPU: its towers are run to count the placeholder tokens."""
    accepted = inspect.signature(model.forward).parameters
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        inputs = {} if model.config.model_type in TEXT_ONLY else media_inputs(model)
        placeholders = placeholder_ids(model, inputs)
    if "input_ids" not in accepted or (inputs and model.config.is_encoder_decoder and model.main_input_name in inputs):
        return inputs
    input_ids = torch.tensor([TEXT_IDS[:2] + placeholders + TEXT_IDS[2:]])
    inputs["input_ids"] = input_ids
    if "attention_mask" in accepted:
        inputs["attention_mask"] = torch.ones_like(input_ids)
    is_media = (input_ids == _first_or(placeholders, -1)).long()
    if placeholders:
        inputs |= {name: is_media for name in ("mm_token_type_ids", "token_type_ids") if name in accepted}
    return inputs


def loss_inputs(model: PreTrainedModel, inputs: dict[str, Tensor]) -> dict[str, Any]:
    if not model.config.is_encoder_decoder:
        return inputs | {"labels": inputs["input_ids"].clamp(TEXT_IDS[0], TEXT_IDS[-1])}
    labels = torch.tensor([TEXT_IDS])
    return inputs | {"labels": labels, "decoder_input_ids": labels.roll(1)}


def _first_or(ids: list[int], default: int) -> int:
    return ids[0] if ids else default
