"""The inputs of each step of an ordinary model, as slices of masks and positions that are grown ahead of time."""

from typing import Any

import torch

from ..devices import move_inputs


# Inputs with one value per token, along their last dimension.
PER_TOKEN = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids", "position_ids", "decoder_position_ids")
HORIZON = 64


def is_inherited(method: Any) -> bool:
    return getattr(method, "__qualname__", "").startswith("GenerationMixin.")


def has_plain_steps(model: Any, cache: Any) -> bool:
    """Whether all that `prepare_inputs_for_generation` would do after the prefill is to slice."""
    methods = (model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation)
    return all(map(is_inherited, methods)) and not model.is_remote_code() and not cache.is_compileable


class PlainSteps:
    """To prepare each step anew costs as much as a small model's layer, and a draft takes many steps."""

    def __init__(self, model: Any, kwargs: dict[str, Any], length: int, mask_name: str) -> None:
        """`kwargs` cover `length` tokens."""
        self.length, self.mask_name = length, mask_name
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        self._inputs = move_inputs(
            model, {name: kwargs[name] for name in kwargs if name not in ("labels", "mm_encoder_outputs")}
        )
        self._ids_name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        self._per_token = [name for name in PER_TOKEN if name in self._inputs]
        self._device = model.device

    def inputs(self, ids: torch.Tensor, seen: int) -> dict[str, Any]:
        """For `ids`, which follow `seen` tokens. They must end before `length`."""
        start = seen - self.length
        end = start + ids.shape[1]
        inputs = self._inputs | {
            self._ids_name: (ids if ids.device == self._device else ids.to(self._device)).contiguous()
        }
        for name in self._per_token:
            inputs[name] = inputs[name][..., start:end].contiguous()
        if self.mask_name in inputs:
            inputs[self.mask_name] = inputs[self.mask_name][:, :end].contiguous()
        return inputs
