"""The model that verifies."""

from typing import Any

from torch import Tensor

from ....utils import ModelOutput
from ..capabilities.blocks import longest_block
from ..graphs.session import Replay
from ..types import Call
from .limits import Limits
from .runner import Kernel, Runner


class Target(Runner):
    def __init__(self, call: Call, verifies: bool, replay: Replay | None, kernel: Kernel | None) -> None:
        """Unless it `verifies`, it only ever takes single steps, and is never taken back."""
        compiled = None
        if call.model._valid_auto_compile_criteria(call.model_kwargs, call.config):
            compiled = call.model.get_compiled_call(call.config.compile_config)
        super().__init__(
            call.model,
            call.input_ids,
            call.model_kwargs,
            call.config,
            is_users_cache=is_users_cache(call),
            replay=replay,
            compiled=compiled,
            kernel=kernel,
        )
        self._verifies = verifies
        self._returns_cache = returns_cache(call)
        self._limits = Limits(call.model.config, self.inputs)
        self._longest_block = longest_block(call.model)

    @property
    def prefills_alone(self) -> bool:
        rescales_in_prompt = self.is_users_cache and self._limits.rescale_between(0, self.length)
        return super().prefills_alone or rescales_in_prompt or self._shows_pads()

    def room(self) -> int:
        """How many drafted tokens the next pass can take."""
        if not self.is_prefilled and self.prefills_alone:
            return 0
        room_in_block = max(self._longest_block - (self.length - self.seen), 0)
        return min(self._limits.room(self.length), room_in_block)

    def score(self, drafted: Tensor, **overrides: Any) -> ModelOutput:
        """The outputs for the last kept token and for each of `drafted`, `[rows, count]`."""
        self.append(drafted)
        count = drafted.shape[1]
        if self._verifies and (count or self.is_prefilled):  # without a draft, a long prompt need not be recorded
            self.record_past(count + 1)
        outputs = self.step(count + 1, **overrides)
        if outputs.logits.shape[1] <= count:
            raise ValueError(
                f"{type(self.model).__name__} cannot verify a draft: given {count + 1} tokens, it scored "
                f"{outputs.logits.shape[1]}. Its `prepare_inputs_for_generation` must pass on all new tokens."
            )
        return outputs

    def settled_kwargs(self) -> dict[str, Any]:
        """Its other inputs for the whole text, as upstream's loop would have them."""
        self.inputs.settle(self.length)
        return self.inputs.kwargs

    def idle(self) -> None:
        """A pass that changes nothing, for a rank that is done while others still need its shard of the weights."""
        last = self.ids[:, -1:]
        self.score(last[:, :0])
        self.rewind(self.length - 1)
        self.append(last)

    def close(self, text: Tensor, is_done: bool) -> None:
        """Leaves the cache as plain decoding would, if anyone can reach it."""
        is_returned = self._returns_cache and is_done
        # When a stop rule ends the call, all rows may have run on past the last token.
        fed = text[:, :-1] if is_done else text
        self.release(fed if self.is_users_cache or is_returned else None)
        if is_returned and self.seen < fed.shape[1]:  # the pads of rows that ended early
            self.rewind(self.seen)
            self.append(fed[:, self.seen :])
            self.step(1)

    def _shows_pads(self) -> bool:
        """In eager attention a pad has no key to attend to, and so takes in all keys of its pass, drafted ones too."""
        if not self._returns_cache or self._text_config._attn_implementation != "eager":
            return False
        mask = self.inputs.kwargs.get(self.inputs.mask_name)
        return mask is not None and not mask.all()


def is_users_cache(call: Call) -> bool:
    return getattr(call.model_kwargs.get("cache"), "_is_user_defined", False)


def returns_cache(call: Call) -> bool:
    return bool(call.config.return_dict_in_generate) or is_users_cache(call)
