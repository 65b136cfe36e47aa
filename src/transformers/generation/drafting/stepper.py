"""A model, its cache and the tokens so far, moving forward by a block and back over rejected tokens."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ...cache_utils import EncoderDecoderCache
from ..configuration_utils import GenerationConfig
from ..devices import move_inputs
from .plain_steps import HORIZON, PlainSteps, has_plain_steps, is_inherited


# Past one of these a model fails, or scales all its positions anew, so a block of drafted tokens must not cross it.
POSITION_LIMITS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
# The prefill takes these along with drafted tokens. With any other tensor it has to run on the prompt alone.
PLAIN_INPUTS = frozenset(
    ["attention_mask", "position_ids", "token_type_ids", "decoder_attention_mask", "decoder_position_ids"]
)


def unwrapped(model: Any) -> Any:
    """A PEFT or compiled wrapper passes `_prefill` on to the model inside, so that one is used throughout."""
    return model._prefill.__self__


def self_attention_layers(cache: Any) -> list[Any]:
    return getattr(cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache, "layers", [])


def stop_recording(layers: list[Any]) -> None:
    for layer in layers:
        if getattr(layer, "record_past", False):
            layer.record_past = False


def position_limits(config: Any) -> list[int]:
    config = config.get_text_config(decoder=True)
    limits = [getattr(config, name, None) for name in POSITION_LIMITS]
    return [limit for limit in limits if isinstance(limit, int) and limit > 0]


class Stepper:
    """
    Attributes:
        length: The number of tokens so far, in `ids`.
        seen: How many of them the cache holds. 0 before the prefill, even if the cache came filled.
        kwargs: The other inputs of the model. Masks and positions cover the first `settled` tokens.
    """

    _parts: list[torch.Tensor]

    def __init__(
        self, model: Any, input_ids: torch.Tensor, model_kwargs: dict[str, Any], generation_config: GenerationConfig
    ) -> None:
        self.ids, self.kwargs, self.config = input_ids, dict(model_kwargs), generation_config
        self.model = model = unwrapped(model)
        self.seen, self.settled, self.is_prefilled = 0, input_ids.shape[1], False
        self.call: Callable[..., Any] = model
        self.around_step: Callable[[], AbstractContextManager] = nullcontext
        self.is_encoder_decoder = model.config.is_encoder_decoder
        self.mask_name = "decoder_attention_mask" if self.is_encoder_decoder else "attention_mask"
        self.positions_name = "decoder_position_ids" if self.is_encoder_decoder else "position_ids"

        # Positions that the cache or the embeddings hold, and `ids` do not.
        mask = self.kwargs.get(self.mask_name)
        mask_length = getattr(generation_config, "_mask_length", 0) if mask is None else mask.shape[1]
        self.offset = max(mask_length - self.settled, 0)

        # Some models grow inputs of their own, one token at a time and from their outputs.
        self.grows_own_inputs = not is_inherited(model._update_model_kwargs_for_generation)
        self._outputs: Any = {}
        tensors = {name for name, value in self.kwargs.items() if isinstance(value, torch.Tensor)}
        self.has_side_inputs = bool(tensors - PLAIN_INPUTS or self.kwargs.get("mm_encoder_outputs"))
        self.prefills_alone = bool(
            self.has_side_inputs
            or generation_config.prefill_chunk_size
            or self.grows_own_inputs
            # Such a model puts this in place of the `logits_to_keep` that the prefill passes on.
            or hasattr(model.config, "num_logits_to_keep")
        )
        self._plain_steps: PlainSteps | None = None
        # Mllama keeps an image's keys in the same cache as the text's.
        self._image_layers = getattr(model.config.get_text_config(decoder=True), "cross_attention_layers", None)

    @property
    def cache(self) -> Any:
        return self.kwargs["cache"]

    @property
    def ids(self) -> torch.Tensor:
        """`[batch, length]`. It is put together only when asked for, which a draft's steps seldom do."""
        if len(self._parts) > 1:
            self._parts = [torch.cat(self._parts, dim=1)]
        return self._parts[0]

    @ids.setter
    def ids(self, ids: torch.Tensor) -> None:
        self._parts = [ids]
        self.length = ids.shape[1]

    def append(self, tokens: torch.Tensor) -> None:
        """`tokens` must be on the device of `ids`."""
        self._parts.append(tokens)
        self.length += tokens.shape[1]

    def forward(self, keep: int, uncompiled: bool = False, **overrides: Any) -> Any:
        """Feeds the tokens that the cache lacks. The outputs have logits for at least the last `keep` of them."""
        length = self.length
        if "logits_to_keep" in self.kwargs:
            overrides["logits_to_keep"] = keep
        if self.is_prefilled:
            call = self.model if uncompiled else self.call
            with self.around_step():
                outputs = call(**self._step_inputs() | overrides, return_dict=True)
        else:
            config = copy.copy(self.config)
            if hasattr(config, "_mask_length"):
                config._mask_length += length - self.settled
            outputs = self.model._prefill(self.ids, config, self._kwargs_at(length) | overrides)
        self.kwargs["cache"], self.seen, self.is_prefilled = outputs.cache, length, True
        if self.grows_own_inputs:
            self._outputs = outputs
        return outputs

    def rewind_cache(self, length: int) -> None:
        """A sliding or recurrent layer can do this once per recorded stretch."""
        if self.is_prefilled and self._image_layers:
            for index, layer in enumerate(self.cache.layers):
                if index not in self._image_layers:
                    layer.crop(min(length - self.seen, 0))
        elif self.is_prefilled:
            self.cache.crop(min(length - self.seen, 0))
        self.seen = min(self.seen, length)

    def rewind(self, length: int) -> None:
        """Forgets all after `length` tokens."""
        self.rewind_cache(length)
        if length < self.length:
            self.ids = self.ids[:, :length]

    def settle(self) -> None:
        """Grows `kwargs` to cover `ids`, which must not be rewound past their present length again."""
        self.kwargs, self.settled = self._kwargs_at(self.length), self.length

    def replace_inputs(self, per_token: dict[str, torch.Tensor], length: int) -> None:
        """Takes masks and positions that cover `length` tokens."""
        self.kwargs, self.settled, self._plain_steps = self.kwargs | per_token, length, None

    def _step_inputs(self) -> dict[str, Any]:
        length, steps = self.length, self._plain_steps
        if steps is None or length >= steps.length:
            if self.has_side_inputs or not has_plain_steps(self.model, self.cache):
                kwargs = self._kwargs_at(length) | {"next_sequence_length": length - self.seen}
                return move_inputs(self.model, self.model.prepare_inputs_for_generation(self.ids, **kwargs))
            covered = max(length, self.settled) + HORIZON
            steps = self._plain_steps = PlainSteps(self.model, self._kwargs_at(covered), covered, self.mask_name)
        latest = self._parts[-1]
        return steps.inputs(latest if latest.shape[1] == length - self.seen else self.ids[:, self.seen :], self.seen)

    def _kwargs_at(self, length: int) -> dict[str, Any]:
        kwargs, missing = dict(self.kwargs), length - self.settled
        if missing > 0:
            for count in [1] * missing if self.grows_own_inputs else [missing]:
                kwargs = self.model._update_model_kwargs_for_generation(
                    self._outputs, kwargs, is_encoder_decoder=self.is_encoder_decoder, num_new_tokens=count
                )
        return kwargs
