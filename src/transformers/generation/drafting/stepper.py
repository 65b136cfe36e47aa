"""A model, its cache and the tokens so far, moving forward by a block and back over rejected tokens."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch

from ...cache_utils import EncoderDecoderCache
from ..configuration_utils import GenerationConfig
from ..devices import move_inputs


# Past one of these a model fails, or scales all its positions anew, so a block of drafted tokens must not cross it.
POSITION_LIMITS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
# The prefill takes these along with drafted tokens. With any other tensor it has to run on the prompt alone.
PLAIN_INPUTS = frozenset(
    ["attention_mask", "position_ids", "token_type_ids", "decoder_attention_mask", "decoder_position_ids"]
)


def self_attention_layers(cache: Any) -> list[Any]:
    return getattr(cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache, "layers", [])


def position_limits(config: Any) -> list[int]:
    config = config.get_text_config(decoder=True)
    limits = [getattr(config, name, None) for name in POSITION_LIMITS]
    return [limit for limit in limits if isinstance(limit, int) and limit > 0]


class Stepper:
    """
    Attributes:
        ids: `[batch, length]`, the tokens so far.
        seen: How many of them the cache holds. 0 before the prefill, even if the cache came filled.
        kwargs: The other inputs of the model. Masks and positions cover the first `settled` tokens.
    """

    def __init__(
        self, model: Any, input_ids: torch.Tensor, model_kwargs: dict[str, Any], generation_config: GenerationConfig
    ) -> None:
        self.ids, self.kwargs, self.config = input_ids, dict(model_kwargs), generation_config
        # A PEFT or compiled wrapper passes `_prefill` on to the model inside, so that one is used throughout.
        self.model = model = model._prefill.__self__
        self.seen, self.settled, self.is_prefilled = 0, input_ids.shape[1], False
        self.call: Callable[..., Any] = model
        self.is_encoder_decoder = model.config.is_encoder_decoder
        self.mask_name = "decoder_attention_mask" if self.is_encoder_decoder else "attention_mask"

        # Positions that the cache or the embeddings hold, and `ids` do not.
        mask = self.kwargs.get(self.mask_name)
        mask_length = getattr(generation_config, "_mask_length", 0) if mask is None else mask.shape[1]
        self.offset = max(mask_length - self.settled, 0)

        # Some models grow inputs of their own, one token at a time and from their outputs.
        grow = model._update_model_kwargs_for_generation
        self._grows_own_inputs = not grow.__qualname__.startswith("GenerationMixin.")
        self._outputs: Any = {}
        tensors = {name for name, value in self.kwargs.items() if isinstance(value, torch.Tensor)}
        self.prefills_alone = bool(
            tensors - PLAIN_INPUTS
            or self.kwargs.get("mm_encoder_outputs")
            or generation_config.prefill_chunk_size
            or self._grows_own_inputs
            # Such a model puts this in place of the `logits_to_keep` that the prefill passes on.
            or hasattr(model.config, "num_logits_to_keep")
        )

    @property
    def cache(self) -> Any:
        return self.kwargs["cache"]

    def append(self, tokens: torch.Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens.to(self.ids.device)], dim=1)

    def forward(self, keep: int, **overrides: Any) -> Any:
        """Feeds the tokens that the cache lacks. The outputs have logits for at least the last `keep` of them."""
        length = self.ids.shape[1]
        kwargs = self._kwargs_at(length) | overrides
        if "logits_to_keep" in kwargs:
            kwargs["logits_to_keep"] = keep
        if self.is_prefilled:
            inputs = self.model.prepare_inputs_for_generation(
                self.ids, next_sequence_length=length - self.seen, **kwargs
            )
            if "logits_to_keep" in inputs:
                inputs["logits_to_keep"] = keep
            outputs = self.call(**move_inputs(self.model, inputs), return_dict=True)
        else:
            config = copy.copy(self.config)
            if hasattr(config, "_mask_length"):
                config._mask_length += length - self.settled
            outputs = self.model._prefill(self.ids, config, kwargs)
        self.kwargs["cache"], self.seen, self.is_prefilled = outputs.cache, length, True
        if self._grows_own_inputs:
            self._outputs = outputs
        return outputs

    def rewind(self, length: int) -> None:
        """Forgets all after `length` tokens. A sliding or recurrent layer can do this once per recorded stretch."""
        if self.is_prefilled:
            self.cache.crop(min(length - self.seen, 0))
        self.ids, self.seen = self.ids[:, :length], min(self.seen, length)

    def settle(self) -> None:
        """Grows `kwargs` to cover `ids`, which must not be rewound past their present length again."""
        self.kwargs, self.settled = self._kwargs_at(self.ids.shape[1]), self.ids.shape[1]

    def _kwargs_at(self, length: int) -> dict[str, Any]:
        kwargs, missing = dict(self.kwargs), length - self.settled
        if missing > 0:
            for count in [1] * missing if self._grows_own_inputs else [missing]:
                kwargs = self.model._update_model_kwargs_for_generation(
                    self._outputs, kwargs, is_encoder_decoder=self.is_encoder_decoder, num_new_tokens=count
                )
        return kwargs


class Target(Stepper):
    """The model that verifies. As a context manager, it leaves the cache as plain decoding would, also on an error."""

    def __init__(
        self, model: Any, input_ids: torch.Tensor, model_kwargs: dict[str, Any], generation_config: GenerationConfig
    ) -> None:
        super().__init__(model, input_ids, model_kwargs, generation_config)
        if not self.cache.is_croppable:
            layers = sorted(
                {type(layer).__name__ for layer in self_attention_layers(self.cache) if not layer.is_croppable}
            )
            raise ValueError(
                "Assisted decoding requires a cache that can be cropped to restore the states after draft "
                f"verification, and this {type(self.cache).__name__} cannot: it has {', '.join(layers)}."
            )
        if model._valid_auto_compile_criteria(model_kwargs, generation_config):
            self.call = model.get_compiled_call(generation_config.compile_config)

        layers = self_attention_layers(self.cache)
        rope = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
        rescaled_at = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
        capacities = {layer.max_cache_len for layer in layers if hasattr(layer, "max_cache_len")}
        self._limits = [*position_limits(model.config), *capacities, *filter(None, [rescaled_at])]
        self._recorded_before = [layer for layer in layers if getattr(layer, "record_past", False)]
        self._unverified = 0
        self._lengths_before: list[tuple[Any, Any]] = []

    def room(self, max_length: int) -> int:
        """How many drafted tokens the next pass can take. The pass itself adds one more."""
        if self.prefills_alone and not self.is_prefilled:
            return 0
        length = self.ids.shape[1]
        free = [limit - self.offset - length for limit in self._limits]
        return min([max(max_length - length - 1, 0), *(room for room in free if room >= 0)])

    def score(self, drafted: torch.Tensor, **overrides: Any) -> Any:
        """The outputs for the last kept token and for each of `drafted`, `[batch, count]`."""
        count = self._unverified = drafted.shape[1]
        self.append(drafted)
        if count and getattr(self.cache, "_is_user_defined", False):
            layers = [layer for layer in self_attention_layers(self.cache) if hasattr(layer, "get_seq_length")]
            self._lengths_before = [(layer, layer.get_seq_length() + 0) for layer in layers]
        # Without a draft, a long prompt need not be recorded.
        if count or self.is_prefilled:
            self.cache.activate_past_recording(recurrent_states_to_keep=count)
            return self.forward(count + 1, **overrides)
        outputs = self.forward(1, **overrides)
        self.cache.activate_past_recording(recurrent_states_to_keep=0)
        return outputs

    def keep(self, input_ids: torch.Tensor) -> None:
        """Continues from the verified `input_ids`, whose last token the cache does not hold yet."""
        self.rewind(input_ids.shape[1] - 1)
        self.ids, self._lengths_before = input_ids, []
        self.settle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        for layer, length in self._lengths_before:
            if layer.get_seq_length() > length:
                layer.crop(-self._unverified)
        for layer in self_attention_layers(self.cache):
            if getattr(layer, "record_past", False) and layer not in self._recorded_before:
                layer.record_past = False
