"""Decides whether a call keeps the model's static cache, gets a new one, or is better off without replay."""

import inspect
from typing import TYPE_CHECKING

import torch

from ....placement.refusals import No
from .cache_layers import is_sliding
from .call_state import CallState
from .capacity import capacity_for
from .failure import Attempt, Failure, room_per_token
from .fingerprint import fingerprint
from .graph_cache import GraphCache
from .obstacles import NotReplayable, masks_by_window
from .redirect import CacheRedirect
from .slowdowns import slowdown


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel


class StaticCacheProvider:
    """For one model in one call. Where replay should not go on, it raises `NotReplayable`."""

    def __init__(
        self,
        model: "PreTrainedModel",
        graph_cache: GraphCache,
        call: CallState,
        gpus: list[torch.device],
        max_positions: int,
    ) -> None:
        self._model = model
        self._graph_cache = graph_cache
        self._call = call
        self._gpus = gpus
        self._max_positions = max_positions
        self._takes_attention_mask = "attention_mask" in inspect.signature(model.forward).parameters
        self._known_to_gain: set[tuple[int, int]] = set()  # pairs of a step's tokens and a capacity
        self._attempt: Attempt | None = None

    def provide(self, redirect: CacheRedirect, count: int, tokens_left: int) -> None:
        """Leaves the graph cache with a static cache for a step of `count` tokens, which `tokens_left` may follow."""
        step_end = redirect.length + count
        if step_end > self._max_positions:
            raise NotReplayable(f"the text has passed its {self._max_positions} positions", "End the call within them")
        if any(map(is_sliding, redirect.layers)) and not masks_by_window(self._model):
            raise NotReplayable("it leaves its sliding window to a cache that counts in Python")

        capacity = capacity_for(step_end, step_end + tokens_left, self._max_positions)
        padded_length = self._padded_encoder_length(redirect)
        if self._attempt is None:
            self._attempt = Attempt(redirect.layout(), room_per_token(self._gpus, capacity))
            self._require_no_known_failure(self._attempt)

        fits = self._graph_cache.fits(redirect, step_end, capacity, padded_length)
        if fits and not self._is_too_long(redirect, count, capacity):
            return
        self.require_gain(redirect, count, capacity)
        self._call.clear()
        self._graph_cache.rebuild(redirect, capacity, padded_length)
        self._graph_cache.clear_when_freed(self._model.parameters())

    def require_gain(self, redirect: CacheRedirect, count: int, capacity: int) -> None:
        """Raises if steps of `count` tokens over a static cache of `capacity` would be slower than plain ones."""
        if (count, capacity) in self._known_to_gain:
            return
        if no := slowdown(self._model, redirect, count, capacity):
            raise NotReplayable(no.reason, no.cure)
        self._known_to_gain.add((count, capacity))

    def remember_failure(self, no: No, lacked_memory: bool) -> None:
        """Spares the next calls an attempt like this call's."""
        if self._attempt is not None:
            failure = Failure(no, fingerprint(self._model), self._attempt, lacked_memory)
            self._graph_cache.remember_failure(failure)

    def _require_no_known_failure(self, attempt: Attempt) -> None:
        failure = self._graph_cache.failure
        if failure is not None and failure.would_recur(fingerprint(self._model), attempt):
            raise NotReplayable(failure.no.reason, failure.no.cure)
        self._graph_cache.forget_failure()

    def _is_too_long(self, redirect: CacheRedirect, count: int, capacity: int) -> bool:
        """Whether the static cache of an earlier, longer call would make replay lose, where `capacity` may not."""
        kept_capacity = self._graph_cache.static_cache.capacity
        if kept_capacity <= capacity or self._known_to_gain:
            return False
        return slowdown(self._model, redirect, count, kept_capacity) is not None

    def _padded_encoder_length(self, redirect: CacheRedirect) -> int:
        """The encoder's length if a mask can hide padding after it, or else 0."""
        lengths = set(redirect.encoder_lengths())
        if len(lengths) != 1:
            return 0
        encodes_text = self._model.config.is_encoder_decoder and self._model.main_input_name == "input_ids"
        if not encodes_text or not self._takes_attention_mask:
            return 0
        return lengths.pop()
