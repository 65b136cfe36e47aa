"""The one place where a model takes a step."""

import copy
from functools import partial
from typing import Any

import torch

from ...placement.cpu_linear import has_slow_linear, with_fast_linear
from ..configuration_utils import GenerationConfig
from ..decoding.graphs.buffers import Step
from ..decoding.graphs.session import Replay
from ..devices import as_column, sent
from ..originals import is_original
from ..step_states import with_own_states
from . import caches, rows
from .inputs import Inputs


def unwrapped(model: Any) -> Any:
    """The model inside a PEFT or compiled wrapper, which passes `_prefill` on to it anyway."""
    return next(module for module in model.modules() if hasattr(type(module), "_prefill"))


def shared_length(ids: torch.Tensor, other: torch.Tensor) -> int:
    length = min(ids.shape[1], other.shape[1])
    return int((ids[:, :length] == other[:, :length].to(ids.device)).all(0).cumprod(0).sum())


class Runner:
    """The cache holds `seen` of the `length` tokens in `ids`. That is 0 before the prefill, even if it came filled."""

    def __init__(self, model: Any, ids: torch.Tensor, kwargs: dict[str, Any], config: GenerationConfig) -> None:
        self.model, self.inputs, self._config = model, Inputs(model, kwargs, ids.shape[1], config), config
        self._parts, self.device, self.length, self.seen, self.is_prefilled = [ids], ids.device, ids.shape[1], 0, False
        self.compiled: Any = None
        self.replay: Replay | None = None
        self._tuned: Any = with_fast_linear if has_slow_linear(model) else lambda forward: forward
        # A model with `num_logits_to_keep` puts that in place of the prefill's `logits_to_keep`.
        has_own_prefill = not is_original(model._prefill) or hasattr(model.config, "num_logits_to_keep")
        has_own_inputs = self.inputs.have_side_inputs or self.inputs.grow_by_token
        self.prefills_alone = bool(has_own_prefill or has_own_inputs or config.prefill_chunk_size)
        self._shift: rows.RowShift | None = None
        self._text_config = model.config.get_text_config(decoder=True)
        # Mllama keeps an image's keys in the same cache as the text's.
        self._image_layers = getattr(self._text_config, "cross_attention_layers", None)
        self.use(self.cache, is_users=getattr(self.cache, "_is_user_defined", False))

    def use(self, cache: Any, is_users: bool) -> None:
        """Before the prefill. A user's cache outlives an error, so each pass first notes how far it has got."""
        self.inputs.kwargs["cache"], self.is_users_cache = cache, is_users
        self._to_stop = [layer for layer in caches.forgetful_layers(cache) if not layer.record_past]
        self._recorded_from: int | None = None
        self._before_pass: list[list[Any]] | None = None
        self._is_torn = False

    @property
    def cache(self) -> Any:
        return self.inputs.kwargs["cache"]

    @property
    def ids(self) -> torch.Tensor:
        """`[batch, length]`. It is put together only when asked for, which a draft's steps seldom do."""
        if len(self._parts) > 1:
            self._parts = [torch.cat(self._parts, dim=1)]
        return self._parts[0]

    @property
    def floor(self) -> int:
        """The least length that the cache can go back to."""
        recorded_from = self.seen if self._recorded_from is None else self._recorded_from
        return recorded_from if caches.forgetful_layers(self.cache) else 0

    def text(self) -> torch.Tensor:
        """The ids in their columns of plain decoding."""
        return self.ids if self._shift is None else self._shift.unshifted(self.ids)

    def can_shift_rows(self) -> bool:
        return rows.can_shift(self.model, self.inputs, self.ids, is_replayed=self.replay is not None)

    def append(self, tokens: torch.Tensor) -> None:
        if count := tokens.shape[1]:
            self._parts.append(sent(tokens, self.device))
            self.length += count

    def record(self, states: int) -> None:
        """From here on the cache can go back, by up to `states` tokens of one pass."""
        self.cache.activate_past_recording(recurrent_states_to_keep=states)
        self._recorded_from = self.seen

    def step(self, keep: int, uncompiled: bool = False, **overrides: Any) -> Any:
        """Feeds the tokens that the cache lacks. The outputs have logits for at least the last `keep` of them."""
        if "logits_to_keep" in self.inputs.kwargs:
            overrides["logits_to_keep"] = keep
        if self.replay is not None and self.replay.is_on and self.is_prefilled:
            describe, plain = partial(self._describe, overrides), partial(self._forward, True, overrides)
            outputs = self.replay.step(self.cache, self.length - self.seen, self.length, describe, plain)
        elif self.replay is not None and self.replay.is_on:
            outputs = self.replay.prefill(self.cache, partial(self._forward, uncompiled, overrides))
        else:
            outputs = self._forward(uncompiled, overrides)
        if is_new := (cache := outputs.cache) is not self.cache:
            self._recorded_from, self._to_stop = None, self._to_stop + caches.forgetful_layers(cache)
        self.inputs.take(cache, outputs, is_new or not self.is_prefilled)
        self.seen, self.is_prefilled, self._before_pass = self.length, True, None
        return outputs

    def keep(self, lengths: list[int], last_tokens: list[int]) -> None:
        """Row by row, keeps `length - 1` tokens and ends on `last_token`, which the next step feeds."""
        width = max(lengths)
        if self._shift is None and min(lengths) == width:
            self.rewind(width - 1)
        else:
            self._lay_out([width - length for length in lengths], width - 1)
        self.append(as_column(last_tokens, self.device))
        if self.inputs.grow_by_token and self.is_prefilled:
            self.inputs.settle(self.length)

    def rewind(self, length: int) -> None:
        """Forgets all after `length` tokens, which must not be below `floor`."""
        self._is_torn, count = True, max(self.seen - length, 0)
        if self.is_prefilled and self._image_layers:
            for index, layer in enumerate(self.cache.layers):
                layer.crop(0 if index in self._image_layers else -count)
        elif self.is_prefilled and (count or self._recorded_from is not None):
            self.cache.crop(-count)  # also by 0, at which a layer drops its record
        self.seen, self._is_torn = self.seen - count, False
        self._recorded_from = None if self._recorded_from is None else self.seen
        while length < self.length:
            self.length -= (last := self._parts.pop()).shape[1]
            if self.length < length or not self._parts:
                self._parts, self.length = [*self._parts, last[:, : length - self.length]], length

    def release(self, text: torch.Tensor | None) -> None:
        """Ends a call, or an error at any point of it. With `text`, the cache is left to be continued from that."""
        if self.replay is not None and not self.replay.close(keeps_cache=text is not None):
            self._is_torn = True
        if text is not None and not self._is_torn:
            depth = getattr(self._text_config, "num_hidden_layers", 0)
            if self._before_pass is not None and caches.mend(self.cache, self._before_pass, depth):
                self.seen, self.is_prefilled = self.length, True
            elif self._before_pass is not None and self._recorded_from is not None:
                self._recorded_from = self.seen
            self._is_torn = not self.cache.get_seq_length()
        if text is not None and self._is_torn:
            caches.clear(self.cache)
        elif text is not None and self._shift is None:
            self.rewind(max(shared_length(self.ids, text), self.floor))
        elif text is not None:
            self._lay_out([0] * len(text), shared_length(self.text(), text))
        for layer in self._to_stop:
            caches.stop_recording(layer)

    def _forward(self, uncompiled: bool, overrides: dict[str, Any]) -> Any:
        self._before_pass = caches.progress(self.cache) if self.is_users_cache else None
        if not self.is_prefilled:
            config = copy.copy(self._config)
            if hasattr(config, "_mask_length"):
                config._mask_length += self.length - self.inputs.settled
            return self.model._prefill(self.ids, config, self.inputs.at(self.length) | overrides)
        if self.inputs.are_sliced:
            inputs = self.inputs.sliced(self._new_ids(), self.seen, self.length)
        else:
            inputs = self.inputs.prepared(self.ids, self.seen)
        if self.compiled is None or uncompiled:
            return self._tuned((self._shift or self).model)(**inputs | overrides, return_dict=True)
        return with_own_states(self.compiled(**inputs | overrides, return_dict=True))

    def _describe(self, overrides: dict[str, Any]) -> Step:
        overrides, names = overrides | {"return_dict": True}, (self.inputs.ids_name, self.inputs.mask_name)
        if self.inputs.are_sliced:
            return self.inputs.for_replay(self._new_ids(), self.length, overrides)
        inputs = self.inputs.prepared(self.ids, self.seen)
        return Step(inputs, overrides, inputs[self.inputs.ids_name], *names)

    def _new_ids(self) -> torch.Tensor:
        count, new = self.length - self.seen, self._parts[-1]
        new = new if new.shape[1] == count else torch.cat(self._parts[-2:], dim=1)
        return new if new.shape[1] == count else self.ids[:, self.seen :]

    def _lay_out(self, pads: list[int], width: int) -> None:
        shift = self._shift = self._shift or rows.RowShift(self.model, self.inputs, self.ids)
        seen = max(min(width, *(self.seen - old + new for old, new in zip(shift.pads, pads))), 0)
        self._is_torn = True
        self._parts, self.length = [shift.lay_out(pads, self.ids, width, self.seen, seen)], width
        self.seen, self._is_torn = seen, False
