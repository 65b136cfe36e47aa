"""
Keeps the caches of recent requests, so that a later one reads only what is new.

They lie in RAM. So they never take the room that a request needs on a GPU.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ....cache_utils import Cache, DynamicCache
from ....generation.continuous_batching.model_changes import signs_of
from ....generation.decoding.rules.acceptance import common_prefix_length
from ....generation.originals import is_original
from ....placement.ram import available_ram
from . import cache_copies, prefix_rules


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel

MAX_ENTRIES = 64
# A chat template may write so many tokens at the end of a prompt otherwise in the next turn.
UNSETTLED_TOKENS = 16
# A request is taken to need this much RAM, and so many times its cache.
WORKING_BYTES = 2**29
CACHES_PER_REQUEST = 3


@dataclass(eq=False)
class _Entry:
    # Those that `cache` holds
    ids: list[int]
    media: bytes
    cache: Cache
    # It knows its own ids.
    draft_cache: Cache | None
    size: int

    def usable_for(self, ids: list[int]) -> int:
        """How many of `ids` it can stand for."""
        shared = common_prefix_length(self.ids, ids)
        return shared if shared == len(self.ids) or cache_copies.can_go_back(self.cache) else 0


@dataclass
class Start:
    """What a request starts from. The caches are its own."""

    inputs: dict[str, Any]
    media: bytes
    cache: Cache
    draft_cache: Cache
    cached_tokens: int = 0


class PrefixCache:
    def __init__(self, model: "PreTrainedModel", capacity: int, bytes_per_token: int) -> None:
        """`capacity` is in bytes."""
        self.capacity = capacity
        self._model = model
        self._bytes_per_token = bytes_per_token
        # From the least recently used
        self._entries: list[_Entry] = []
        self._signs = signs_of(model)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._entries)

    def before_request(self, tokens: int) -> None:
        """Drops all entries if the model has changed, and old ones until there is RAM for a text of `tokens`."""
        if self._entries and signs_of(self._model) != self._signs:
            self._entries.clear()
        need = WORKING_BYTES + CACHES_PER_REQUEST * tokens * self._bytes_per_token
        while self._entries and available_ram() < need:
            del self._entries[0]

    def after_request(self) -> None:
        """What a request itself leaves on the model is no change."""
        self._signs = signs_of(self._model)

    def start(self, inputs: dict[str, Any], draft: "PreTrainedModel | None") -> Start:
        """Of a request that `prefix_rules.can_reuse` allows."""
        model = self._model
        ids = inputs["input_ids"][0].tolist()
        media = prefix_rules.media_in(inputs)
        empty_caches = DynamicCache(config=model.config), DynamicCache(config=draft.config if draft else None)
        start = Start(inputs, prefix_rules.digest_of(media), *empty_caches)

        # The last token is always fed, for its logits. Images and audio are read all together or not at all.
        usable = {entry: entry.usable_for(ids[:-1]) for entry in reversed(self._entries) if entry.media == start.media}
        best = max(usable, key=usable.__getitem__, default=None)
        if best is not None and usable[best] >= max(prefix_rules.end_of_media(model, inputs) if media else 0, 1):
            self._resume(start, best, usable[best])
        if not cache_copies.can_go_back(start.cache) and (start.cached_tokens or not media):
            self._keep_the_settled_part(start, ids)
        return start

    def keep(self, start: Start, text: list[int]) -> None:
        """Takes the caches of a request that has ended, or was cancelled. `text` is its prompt and its answer."""
        length = start.cache.get_seq_length()
        if 0 < length <= len(text):
            self._add(text[:length], start.media, start.cache, start.draft_cache)

    def _resume(self, start: Start, entry: _Entry, length: int) -> None:
        self._entries.remove(entry)
        self._entries.append(entry)
        start.cached_tokens = length
        start.cache = cache_copies.copied(entry.cache)
        if length < len(entry.ids):
            start.cache.crop(length - len(entry.ids))
        if entry.draft_cache is not None:
            start.draft_cache = cache_copies.copied(entry.draft_cache)

        inputs = {name: value for name, value in start.inputs.items() if name in prefix_rules.PER_TOKEN}
        # With a filled cache, such a model would go on from the positions of whichever text it read last.
        own_positions = self._model._prepare_position_ids_for_generation
        if not is_original(own_positions):
            inputs["position_ids"] = own_positions(inputs["input_ids"], dict(start.inputs))
        start.inputs = inputs

    def _keep_the_settled_part(self, start: Start, ids: list[int]) -> None:
        """A cache that cannot go back is also kept near the prompt's end, in case the rest comes otherwise."""
        length = len(ids) - UNSETTLED_TOKENS
        if length - start.cached_tokens > UNSETTLED_TOKENS:
            prefix_rules.prefill(self._model, start.inputs, length, start.cache)
            self._add(ids[:length], start.media, cache_copies.copied(start.cache), draft_cache=None)

    def _add(self, ids: list[int], media: bytes, cache: Cache, draft_cache: Cache | None) -> None:
        if draft_cache is not None and not draft_cache.get_seq_length():
            draft_cache = None
        caches = [cache] if draft_cache is None else [cache, draft_cache]
        if sum(map(cache_copies.size_of, caches)) > self.capacity:
            return
        for each in caches:
            cache_copies.move_to_ram(each)
        new = _Entry(ids, media, cache, draft_cache, sum(map(cache_copies.size_of, caches)))
        self._entries = [old for old in self._entries if not _replaces(new, old)] + [new]
        while self.size > self.capacity or len(self._entries) > MAX_ENTRIES:
            del self._entries[0]


def _replaces(new: _Entry, old: _Entry) -> bool:
    """Whether `new` serves all of the text of `old`, as the next turn of a chat does."""
    return new.media == old.media and new.usable_for(old.ids) == len(old.ids)
