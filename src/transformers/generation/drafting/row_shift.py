"""
Lets each row of a batch keep its own number of drafted tokens (https://huggingface.co/papers/2510.22876).

A cache has one length. So each row is shifted until the right edges meet, behind padding that the mask hides.
"""

import inspect
from typing import Any

import torch
from torch.nn.functional import pad

from ...cache_utils import DynamicLayer
from .column_positions import column_embedding, positions_less
from .plain_steps import PER_TOKEN, is_inherited
from .stepper import Stepper, self_attention_layers


ALIBI_MODELS = ("bloom", "mpt")


def can_shift(stepper: Stepper) -> bool:
    """The cache must be plain keys and values, and a token's position must be able to differ from its column."""
    model, cache = stepper.model, getattr(stepper.cache, "self_attention_cache", stepper.cache)
    layers = self_attention_layers(cache)
    kinds: set[Any] = {type(layer) for layer in layers} or {getattr(cache, "layer_class_to_replicate", None)}
    if kinds != {DynamicLayer} or cache.offloading or stepper.grows_own_inputs:
        return False
    config = model.config.get_text_config(decoder=True)
    accepted = inspect.signature(model.forward).parameters
    is_relative = hasattr(config, "relative_attention_num_buckets") or config.model_type in ALIBI_MODELS
    has_positions = is_relative or column_embedding(model) is not None
    return stepper.mask_name in accepted and (
        has_positions or (stepper.positions_name in accepted and _passes_positions_on(stepper))
    )


def _passes_positions_on(stepper: Stepper) -> bool:
    """Some models take positions, but drop them when they prepare their inputs."""
    prepare = stepper.model.prepare_inputs_for_generation
    if is_inherited(prepare):
        return True
    kwargs = {stepper.positions_name: torch.zeros_like(stepper.ids)} | stepper.kwargs
    return prepare(stepper.ids, is_first_iteration=True, **kwargs).get(stepper.positions_name) is not None


class RowShift:
    """`pads` has, for each row of `stepper`, the columns of padding that shifting has added."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        batch_size, length = stepper.ids.shape
        self.pads = [0] * batch_size
        self._prompt_length = length + stepper.offset
        # Columns at the start of the cache that the mask does not cover, such as GIT's image. They stay in place.
        self._unmasked: int | None = None

        # The inputs of the prompt, from which those of any later layout follow.
        columns = torch.arange(self._prompt_length, device=stepper.ids.device)[None]
        self._prompt: dict[str, Any] = {stepper.mask_name: torch.ones_like(columns)}
        if stepper.positions_name in inspect.signature(stepper.model.forward).parameters:
            self._prompt[stepper.positions_name] = columns
        elif (embedding := column_embedding(stepper.model)) is not None:
            stepper.around_step = lambda: positions_less(self.pads, embedding)
        for name in (stepper.mask_name, *PER_TOKEN):
            # Of an encoder-decoder, the others are the encoder's.
            if stepper.kwargs.get(name) is not None and (name in self._prompt or not stepper.is_encoder_decoder):
                self._prompt[name] = stepper.kwargs[name]

    def align(self, lengths: list[int], last_tokens: list[int]) -> None:
        """Row by row, keeps the first `length - 1` of the stepper's tokens, and ends on `last_token`."""
        width = max(lengths)
        pads = [width - length for length in lengths]
        seen = min(min(self.stepper.seen - old + new, width - 1) for old, new in zip(self.pads, pads))
        self.lay_out(pads, width, seen)
        last = torch.tensor(last_tokens, device=self.stepper.ids.device)
        self.stepper.ids = torch.cat([self.stepper.ids[:, :-1], last[:, None]], dim=1)

    def lay_out(self, pads: list[int], width: int, seen: int) -> None:
        """Gives the rows new `pads`, with `width` columns of which the cache holds `seen`."""
        stepper = self.stepper
        seen = max(seen, 0) if stepper.is_prefilled else 0
        moves = [new - old for old, new in zip(self.pads, pads)]
        # One more column to read from: a prompt of embeddings has no ids.
        stepper.ids = _take(pad(stepper.ids, (0, 1)), _sources(moves, width, stepper.ids.device))
        if stepper.is_prefilled:
            self._shift_cache(moves, seen + stepper.offset)

        sources = _sources(pads, width + stepper.offset, stepper.ids.device)
        past_prompt = (sources - self._prompt_length + 1).clamp(min=0)
        inputs = {}
        for name, values in self._prompt.items():
            values = _take(values, sources)
            if name == stepper.mask_name:
                values = values.masked_fill(past_prompt > 0, 1).masked_fill(sources < 0, 0)
            elif name.endswith("position_ids"):
                values = values + past_prompt
            elif name != "token_type_ids":  # which repeat, where new tokens are always text
                values = values.masked_fill(past_prompt > 0, 0)
            inputs[name] = values
        stepper.replace_inputs(inputs, width)
        self.pads, stepper.seen = pads, seen

    def _shift_cache(self, moves: list[int], length: int) -> None:
        stepper, sources = self.stepper, dict[torch.device, torch.Tensor]()
        if self._unmasked is None:
            self._unmasked = stepper.cache.get_seq_length() - stepper.seen - stepper.offset
        start, end = self._unmasked, self._unmasked + length
        for layer in self_attention_layers(stepper.cache):
            if not layer.is_initialized:
                continue
            if not any(moves):
                layer.crop(min(end - layer.get_seq_length(), 0))
                continue
            device = layer.keys.device
            if device not in sources:
                sources[device] = _sources(moves, end, device)
                sources[device][:, :start] = torch.arange(start, device=device)
            index = sources[device].clamp(0, layer.get_seq_length() - 1)[:, None, :, None]
            layer.keys, layer.values = (s.take_along_dim(index, dim=2) for s in (layer.keys, layer.values))

    def unshifted_ids(self) -> torch.Tensor:
        """The tokens in their columns of plain decoding. A short row ends in repeats."""
        ids = self.stepper.ids
        return _take(ids, _sources([-count for count in self.pads], ids.shape[1], ids.device))


def _sources(moves: list[int], width: int, device: torch.device) -> torch.Tensor:
    """`[batch, width]`: the column that each one is read from, when a row moves to the right."""
    return torch.arange(width, device=device) - torch.tensor(moves, device=device)[:, None]


def _take(values: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    index = sources.clamp(0, values.shape[-1] - 1)
    return values.take_along_dim(index[(None,) * (values.ndim - 2)], dim=-1)
