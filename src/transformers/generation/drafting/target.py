"""The model that verifies."""

from typing import Any, Self

import torch

from ..configuration_utils import GenerationConfig
from .stepper import Stepper, position_limits, self_attention_layers, stop_recording


class Target(Stepper):
    """As a context manager, it leaves the cache as plain decoding would, also on an error."""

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
        self.is_users_cache = getattr(self.cache, "_is_user_defined", False)
        self._unverified = 0
        self._lengths_before: list[tuple[Any, Any]] = []

    def room(self, max_length: int) -> int:
        """How many drafted tokens the next pass can take. The pass itself adds one more."""
        if self.prefills_alone and not self.is_prefilled:
            return 0
        length = self.length
        free = [limit - self.offset - length for limit in self._limits]
        return min([max(max_length - length - 1, 0), *(room for room in free if room >= 0)])

    def score(self, drafted: torch.Tensor, **overrides: Any) -> Any:
        """The outputs for the last kept token and for each of `drafted`, `[batch, count]`."""
        count = self._unverified = drafted.shape[1]
        self.append(drafted.to(self.ids.device))
        if count and self.is_users_cache:
            layers = [layer for layer in self_attention_layers(self.cache) if hasattr(layer, "get_seq_length")]
            self._lengths_before = [(layer, layer.get_seq_length() + 0) for layer in layers]
        # Without a draft, a long prompt need not be recorded.
        if count or self.is_prefilled:
            # The whole block: Mamba's scan, which takes the other tokens, starts from an empty state.
            self.cache.activate_past_recording(recurrent_states_to_keep=count + 1)
            outputs = self.forward(count + 1, **overrides)
            if outputs.logits.shape[1] <= count:
                raise ValueError(
                    f"{type(self.model).__name__} cannot verify a draft: given {count + 1} tokens, it scored "
                    f"{outputs.logits.shape[1]}. Its `prepare_inputs_for_generation` must pass on all new tokens."
                )
            return outputs
        outputs = self.forward(1, **overrides)
        self.cache.activate_past_recording(recurrent_states_to_keep=0)
        return outputs

    def keep(self, input_ids: torch.Tensor) -> None:
        """Continues from the verified `input_ids`, whose last token the cache does not hold yet."""
        self.ids = input_ids
        self.rewind_cache(self.length - 1)
        if self.grows_own_inputs:
            self.settle()
        self.mark_verified()

    def mark_verified(self) -> None:
        self._lengths_before = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        for layer, length in self._lengths_before:
            if layer.get_seq_length() > length:
                layer.crop(-self._unverified)
        stop_recording([layer for layer in self_attention_layers(self.cache) if layer not in self._recorded_before])
