"""All that a model takes beside its ids, grown as the text grows."""

from typing import Any

import torch

from ..configuration_utils import GenerationConfig
from ..decoding.graphs.buffers import Step
from ..devices import move_inputs, sent
from ..originals import is_original


# Inputs with one value per token, along their last dimension.
PER_TOKEN = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids", "position_ids", "decoder_position_ids")
# The prefill takes these along with drafted tokens. With any other tensor it has to run on the prompt alone.
PLAIN = {"attention_mask", "position_ids", "token_type_ids", "decoder_attention_mask", "decoder_position_ids"}
HORIZON = 64


class Inputs:
    """The masks and positions in `kwargs` cover `settled` ids, and `offset` earlier columns that have no ids."""

    def __init__(self, model: Any, kwargs: dict[str, Any], length: int, config: GenerationConfig) -> None:
        self.model, self.kwargs, self.settled, self._device = model, dict(kwargs), length, model.device
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self.ids_name, self.mask_name = f"{prefix}input_ids", f"{prefix}attention_mask"
        self.positions_name = f"{prefix}position_ids"
        mask = kwargs.get(self.mask_name)
        self.offset = max((getattr(config, "_mask_length", 0) if mask is None else mask.shape[1]) - length, 0)
        # Some models grow inputs of their own, one token at a time and from their outputs.
        self.grow_by_token = not is_original(model._update_model_kwargs_for_generation)
        tensors = {name for name, value in kwargs.items() if isinstance(value, torch.Tensor)}
        self.have_side_inputs = bool(tensors - PLAIN or kwargs.get("mm_encoder_outputs"))
        is_custom = self.grow_by_token or self.have_side_inputs or model.is_remote_code()
        self._only_need_slicing = is_original(model.prepare_inputs_for_generation) and not is_custom
        # Whether all that `prepare_inputs_for_generation` would do after the prefill is what `sliced` does.
        self.are_sliced = False
        self._outputs: Any = {}
        self._ahead, self._ahead_length, self._tables = dict[str, Any](), 0, tuple[str, ...]()
        self._columns: dict[str, tuple] | None = None  # the last ones of `_ahead`, cut for single steps

    def at(self, length: int) -> dict[str, Any]:
        kwargs, missing = dict(self.kwargs), length - self.settled
        for count in [1] * missing if self.grow_by_token else [missing] * (missing > 0):
            kwargs = self.model._update_model_kwargs_for_generation(
                self._outputs, kwargs, is_encoder_decoder=self.model.config.is_encoder_decoder, num_new_tokens=count
            )
        return kwargs

    def take(self, cache: Any, outputs: Any, is_new: bool) -> None:
        self.kwargs["cache"], self._outputs = cache, outputs if self.grow_by_token else {}
        if is_new:
            self.are_sliced, self._ahead_length = self._only_need_slicing and not cache.is_compileable, 0

    def settle(self, length: int, per_token: dict[str, torch.Tensor] | None = None) -> None:
        """Covers `length` tokens for good, with these masks and positions or by growing the present ones."""
        self.kwargs = self.at(length) if per_token is None else self.kwargs | per_token
        self.settled, self._ahead_length = length, self._ahead_length * (per_token is None)

    def prepared(self, ids: torch.Tensor, seen: int) -> dict[str, Any]:
        kwargs = self.at(ids.shape[1]) | {"next_sequence_length": ids.shape[1] - seen}
        return move_inputs(self.model, self.model.prepare_inputs_for_generation(ids, **kwargs))

    def sliced(self, new_ids: torch.Tensor, seen: int, length: int) -> dict[str, Any]:
        """From inputs grown ahead of time. To prepare each step anew costs as much as a small model's layer."""
        if length >= self._ahead_length:
            self._grow_ahead(length)
        if self._columns is None:
            cut = {name: self._ahead[name][..., -2 * HORIZON :] for name in self._tables}
            self._columns = {name: each[..., None].movedim(-2, 0).contiguous().unbind() for name, each in cut.items()}
        start, end = seen - self._ahead_length, length - self._ahead_length
        inputs = self._ahead | {self.ids_name: sent(new_ids, self._device).contiguous()}
        for name, columns in self._columns.items():
            is_cut = start + 1 == end and -start <= len(columns)
            inputs[name] = columns[start] if is_cut else inputs[name][..., start:end].contiguous()
        if self.mask_name in inputs:
            inputs[self.mask_name] = inputs[self.mask_name][:, :end].contiguous()
        return inputs

    def for_replay(self, new_ids: torch.Tensor, length: int, overrides: dict[str, Any]) -> Step:
        """The same, for a graph to slice."""
        if length >= self._ahead_length:
            self._grow_ahead(length)
        names, ids = (self.ids_name, self.mask_name), sent(new_ids, self._device)
        return Step(self._ahead, overrides, ids, *names, self._tables, self._ahead_length - length)

    def _grow_ahead(self, length: int) -> None:
        self._ahead_length = max(length, self.settled) + HORIZON
        ahead = self.at(self._ahead_length) | {"labels": None, "mm_encoder_outputs": None}
        self._ahead = move_inputs(self.model, {name: value for name, value in ahead.items() if value is not None})
        self._tables, self._columns = tuple(name for name in PER_TOKEN if name in self._ahead), None
