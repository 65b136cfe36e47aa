"""The model that verifies."""

from typing import Any

import torch

from ..configuration_utils import GenerationConfig
from ..stepping.caches import layers_of
from ..stepping.limits import Limits
from ..stepping.runner import Runner
from .exact_blocks import longest_block
from .step_outputs import StepOutputs


class Target(Runner):
    def __init__(
        self, model: Any, ids: torch.Tensor, kwargs: dict[str, Any], config: GenerationConfig, verifies: bool
    ) -> None:
        """Unless it `verifies`, it only ever takes single steps, and is never taken back."""
        cache: Any = kwargs.get("cache")
        if verifies and (cache is None or not cache.is_croppable):
            layers = sorted({type(layer).__name__ for layer in layers_of(cache) if not layer.is_croppable})
            raise ValueError(
                "Assisted decoding requires a cache that can be cropped to restore the states after draft "
                f"verification, and this {type(cache).__name__} cannot: it has {', '.join(layers) or 'no layers'}."
            )
        super().__init__(model, ids, kwargs, config)
        if model._valid_auto_compile_criteria(kwargs, config):
            self.compiled = model.get_compiled_call(config.compile_config)
        self.limits, self.outputs = Limits(model.config, self.inputs), StepOutputs(config, model.config)
        self._verifies, self.returns_cache = verifies, config.return_dict_in_generate or self.is_users_cache
        self._longest_block = longest_block(model)
        # In eager attention a pad has no key to attend to, and so takes in all keys of its pass, drafted ones too.
        mask, is_eager = kwargs.get(self.inputs.mask_name), self._text_config._attn_implementation == "eager"
        shows_pads = self.returns_cache and is_eager and mask is not None and not mask.all()
        self.prefills_alone |= shows_pads or (self.is_users_cache and self.limits.rescale_between(0, self.length))

    def room(self) -> int:
        """How many drafted tokens the next pass can take."""
        if self.prefills_alone and not self.is_prefilled:
            return 0
        room_in_block = max(self._longest_block - (self.length - self.seen), 0)
        return min(self.limits.room(self.length), room_in_block)

    def takes_ragged_rows(self, max_length: int) -> bool:
        """RoPE rescales for all rows at once, so they must get there together."""
        is_in_step = self.outputs.recorded or self.limits.rescale_between(self.length, max_length)
        return not is_in_step and self.can_shift_rows()

    def score(self, drafted: torch.Tensor, **overrides: Any) -> Any:
        """The outputs for the last kept token and for each of `drafted`, `[batch, count]`."""
        self.append(drafted)
        count = drafted.shape[1]
        if self._verifies and (count or self.is_prefilled):  # without a draft, a long prompt need not be recorded
            self.record(count + 1)
        outputs = self.step(count + 1, **overrides)
        if outputs.logits.shape[1] <= count:
            raise ValueError(
                f"{type(self.model).__name__} cannot verify a draft: given {count + 1} tokens, it scored "
                f"{outputs.logits.shape[1]}. Its `prepare_inputs_for_generation` must pass on all new tokens."
            )
        return outputs

    def idle(self) -> None:
        """A pass that changes nothing, for a rank that is done while others still need its shard of the weights."""
        last = self.ids[:, -1:]
        self.score(last[:, :0])
        self.rewind(self.length - 1)
        self.append(last)

    def close(self, text: torch.Tensor, is_done: bool) -> None:
        """Leaves the cache as plain decoding would, if anyone can reach it."""
        # When a stop rule ends the call, all rows may have run on past the last token.
        fed = text[:, :-1] if is_done else text
        self.release(fed if self.is_users_cache or (self.returns_cache and is_done) else None)
        if self.returns_cache and is_done and self.seen < text.shape[1] - 1:  # the pads of rows that ended early
            self.rewind(self.seen)
            self.append(text[:, self.seen : -1])
            self.step(1)
