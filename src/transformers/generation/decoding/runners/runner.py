"""The one place where a model takes a step."""

import copy
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ....cache_utils import Cache
from ....utils import ModelOutput
from ...configuration_utils import GenerationConfig
from ...devices import as_column
from ...originals import is_original
from ...step_states import with_own_states
from ..graphs.buffers import Step
from ..graphs.session import Replay
from . import caches
from .inputs import Inputs
from .rows import RowShift
from .token_buffer import TokenBuffer, shared_length


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel

Forward = Callable[..., ModelOutput]
# Makes a forward use other kernels.
Kernel = Callable[[Forward], Forward]


class Runner:
    """
    A model, its cache and its text.

    The cache holds `seen` of the text's `length` tokens. That is 0 before the prefill, even if the cache came filled.
    """

    def __init__(
        self,
        model: "PreTrainedModel",
        ids: Tensor,
        kwargs: dict[str, Any],
        config: GenerationConfig,
        *,
        is_users_cache: bool = False,
        replay: Replay | None = None,
        compiled: Forward | None = None,
        kernel: Kernel | None = None,
    ) -> None:
        """`kwargs` are the model's other inputs, with its cache. A user's cache is left whole after an error."""
        self.model = model
        self.inputs = Inputs(model, kwargs, ids.shape[1], config)
        self.seen = 0
        self.is_prefilled = False
        self.is_users_cache = is_users_cache
        self._tokens = TokenBuffer(ids)
        self._config = config
        self._text_config = model.config.get_text_config(decoder=True)
        self._replay = replay
        self._compiled = compiled
        self._kernel = kernel
        # Made when the rows first get different lengths
        self._shift: RowShift | None = None

        # The layers that did not record their past before this call, and will not after it
        self._layers_to_stop = [layer for layer in caches.forgetful_layers(self.cache) if not layer.record_past]
        self._recorded_from: int | None = None
        # During a pass over a user's cache, how far each layer had got before it
        self._progress_before_pass: caches.Progress | None = None
        # True while the cache is being changed, and so also after an interrupt there
        self._is_torn = False

    @property
    def cache(self) -> Cache:
        return self.inputs.kwargs["cache"]

    @property
    def ids(self) -> Tensor:
        """`[rows, length]`, as the cache has them."""
        return self._tokens.ids

    @property
    def length(self) -> int:
        return self._tokens.length

    @property
    def floor(self) -> int:
        """The least length that the cache can go back to."""
        if not caches.forgetful_layers(self.cache):
            return 0
        return self.seen if self._recorded_from is None else self._recorded_from

    @property
    def prefills_alone(self) -> bool:
        """Whether the first pass can take only the prompt, and no drafted token."""
        # A model with `num_logits_to_keep` puts that in place of the prefill's `logits_to_keep`.
        has_own_prefill = not is_original(self.model._prefill) or hasattr(self.model.config, "num_logits_to_keep")
        has_own_inputs = self.inputs.have_side_inputs or self.inputs.grow_by_token
        return has_own_prefill or has_own_inputs or bool(self._config.prefill_chunk_size)

    def text(self) -> Tensor:
        """The ids in their columns of plain decoding."""
        return self.ids if self._shift is None else self._shift.unshifted(self.ids)

    def append(self, tokens: Tensor) -> None:
        """The next step feeds them."""
        self._tokens.append(tokens)

    def record_past(self, tokens: int) -> None:
        """From here on the cache can go back, by up to so many tokens of one pass."""
        self.cache.activate_past_recording(recurrent_states_to_keep=tokens)
        self._recorded_from = self.seen

    def step(self, positions: int, may_compile: bool = True, may_replay: bool = True, **overrides: Any) -> ModelOutput:
        """Feeds the tokens that the cache lacks. The outputs have logits for at least the last `positions`."""
        if "logits_to_keep" in self.inputs.kwargs:
            overrides["logits_to_keep"] = positions
        outputs = self._run_pass(may_compile, may_replay, overrides)

        has_new_cache = outputs.cache is not self.cache
        if has_new_cache:
            self._recorded_from = None
            self._layers_to_stop += caches.forgetful_layers(outputs.cache)
        self.inputs.continue_from(outputs, is_first_of_cache=has_new_cache or not self.is_prefilled)
        self.seen = self.length
        self.is_prefilled = True
        self._progress_before_pass = None
        return outputs

    def keep(self, lengths: list[int], last_tokens: list[int]) -> None:
        """Row by row, keeps `length - 1` tokens and ends on `last_token`, which the next step feeds."""
        longest = max(lengths)
        if self._shift is None and min(lengths) == longest:
            self.rewind(longest - 1)
        else:
            self._shift_rows([longest - length for length in lengths], longest - 1)
        self.append(as_column(last_tokens, self._tokens.device))
        if self.inputs.grow_by_token and self.is_prefilled:
            self.inputs.settle(self.length)

    def rewind(self, length: int) -> None:
        """Forgets all after `length` tokens, which must not be below `floor`."""
        count = max(self.seen - length, 0)
        self._is_torn = True
        if self.is_prefilled:
            self._crop(count)
        self.seen -= count
        self._is_torn = False
        if self._recorded_from is not None:
            self._recorded_from = self.seen
        self._tokens.truncate(length)

    def release(self, text: Tensor | None) -> None:
        """Ends a call, or an error at any point of it. With `text`, the cache is left to be continued from that."""
        if self._replay is not None and not self._replay.close(keeps_cache=text is not None):
            self._is_torn = True
        if text is not None:
            self._leave_cache_at(text)
        for layer in self._layers_to_stop:
            caches.stop_recording(layer)

    def _run_pass(self, may_compile: bool, may_replay: bool, overrides: dict[str, Any]) -> ModelOutput:
        if self._replay is None or not self._replay.is_on:
            return self._forward(may_compile, overrides)
        plain = partial(self._forward, False, overrides)
        if not self.is_prefilled:
            return self._replay.prefill(self.cache, plain)
        if not may_replay:
            return self._replay.step_without_graph(self.cache, plain)
        describe = partial(self._describe_step, overrides)
        return self._replay.step(self.cache, self.length - self.seen, self.length, describe, plain)

    def _forward(self, may_compile: bool, overrides: dict[str, Any]) -> ModelOutput:
        if self.is_users_cache:
            self._progress_before_pass = caches.progress(self.cache)
        if not self.is_prefilled:
            return self._prefill(overrides)

        if self.inputs.are_sliced:
            inputs = self.inputs.sliced(self._unseen_ids(), self.seen, self.length)
        else:
            inputs = self.inputs.prepared(self.ids, self.seen)
        if self._compiled is not None and may_compile:
            return with_own_states(self._compiled(**inputs | overrides, return_dict=True))
        forward = self.model if self._shift is None else self._shift.model
        if self._kernel is not None:
            forward = self._kernel(forward)
        return forward(**inputs | overrides, return_dict=True)

    def _prefill(self, overrides: dict[str, Any]) -> ModelOutput:
        config = copy.copy(self._config)
        if hasattr(config, "_mask_length"):  # upstream's note of a mask that it has dropped
            config._mask_length += self.length - self.inputs.settled
        prefill = self.model._prefill if self._kernel is None else self._kernel(self.model._prefill)
        return prefill(self.ids, config, self.inputs.at(self.length) | overrides)

    def _describe_step(self, overrides: dict[str, Any]) -> Step:
        overrides = overrides | {"return_dict": True}
        if self.inputs.are_sliced:
            return self.inputs.for_replay(self._unseen_ids(), self.length, overrides)
        inputs = self.inputs.prepared(self.ids, self.seen)
        return Step(inputs, overrides, inputs[self.inputs.ids_name], self.inputs.ids_name, self.inputs.mask_name)

    def _unseen_ids(self) -> Tensor:
        return self._tokens.last(self.length - self.seen)

    def _crop(self, count: int) -> None:
        """A layer that records its past drops that record at any crop, also at one by 0."""
        # Some models keep an image's keys in the same cache as the text's.
        image_layers = getattr(self._text_config, "cross_attention_layers", None)
        if image_layers:
            for index, layer in enumerate(self.cache.layers):
                layer.crop(0 if index in image_layers else -count)
        elif count or self._recorded_from is not None:
            self.cache.crop(-count)

    def _shift_rows(self, pads: list[int], length: int) -> None:
        """Leaves `length` columns, of which each row has its `pads` on the left."""
        if self._shift is None:
            self._shift = RowShift(self.model, self.inputs, self.ids)
        seen_by_row = [self.seen - old + new for old, new in zip(self._shift.pads, pads)]
        seen = max(min(length, *seen_by_row), 0)
        self._is_torn = True
        self._tokens = TokenBuffer(self._shift.lay_out(pads, self.ids, length, self.seen, seen))
        self.seen = seen
        self._is_torn = False

    def _leave_cache_at(self, text: Tensor) -> None:
        if not self._is_torn:
            self._mend_failed_pass()
            self._is_torn = not self.cache.get_seq_length()
        if self._is_torn:
            caches.clear(self.cache)
        elif self._shift is None:
            self.rewind(max(shared_length(self.ids, text), self.floor))
        else:
            self._shift_rows([0] * len(text), shared_length(self.text(), text))

    def _mend_failed_pass(self) -> None:
        if self._progress_before_pass is None:
            return
        depth = getattr(self._text_config, "num_hidden_layers", 0)
        if caches.mend(self.cache, self._progress_before_pass, depth):
            self.seen = self.length
            self.is_prefilled = True
        elif self._recorded_from is not None:
            self._recorded_from = self.seen
