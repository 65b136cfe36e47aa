"""
The static cache that graphs read and write, and the loan of a call's own cache to it.

A call prefills its own cache as ever. The contents are moved here for the replayed steps, and handed back for any
other pass. So what a call returns is the kind of cache that it would be without replay, and is the caller's alone.
"""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ....cache_utils import (
    CacheLayerMixin,
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionAndStaticFullAttentionLayer,
    LinearAttentionAndStaticSlidingWindowAttentionLayer,
    LinearAttentionLayer,
    StaticCache,
    StaticLayer,
    StaticSlidingWindowLayer,
)
from .obstacles import NotReplayable
from .one_copy import can_share, share


KNOWN_LAYERS = {
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionAndStaticFullAttentionLayer,
    LinearAttentionAndStaticSlidingWindowAttentionLayer,
    LinearAttentionLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
}
RECURRENT_FIELDS = vars(LinearAttentionLayer()).keys()


def halves(cache: Any) -> tuple[Any, Any]:
    """For self-attention, and for cross-attention or None."""
    if type(cache) is EncoderDecoderCache:
        return cache.self_attention_cache, cache.cross_attention_cache
    return cache, None


def cache_obstacle(cache: Any) -> str | None:
    if cache is None:
        return "it has no static cache, or `use_cache` is off"
    for half in (half for half in halves(cache) if half is not None):
        if type(half) not in (DynamicCache, StaticCache) or half.offloading:
            return (
                f"it has no static cache for {'an offloading ' * getattr(half, 'offloading', 0)}{type(half).__name__}"
            )
        for layer in half.layers:
            if type(layer) not in KNOWN_LAYERS:
                return f"it has no static cache for {type(layer).__name__}"
            if isinstance(layer, LinearAttentionLayer) and layer.record_past:
                return "to take drafted tokens back, its recurrent layers keep state in Python"
    return None


def has_keys(layer: Any) -> bool:
    return isinstance(layer, CacheLayerMixin) and layer.keys is not None and layer.keys.ndim > 1


def recurrent_states(layer: Any) -> list[torch.Tensor]:
    if not isinstance(layer, LinearAttentionLayer):
        return []
    states = [state for state in (*layer.conv_states.values(), *layer.recurrent_states.values()) if state is not None]
    return states and [*states, layer.cumulative_length_linear]


def _keys_and_values(layer: Any) -> list[torch.Tensor]:
    return [layer.keys, layer.values] if has_keys(layer) else []


class Loan:
    """While it lasts, the cache has stand-ins for layers, which count in Python as dynamic ones do."""

    def __init__(self, cache: Any) -> None:
        if reason := cache_obstacle(cache):
            raise NotReplayable(reason)
        self.cache, (self._half, cross) = cache, halves(cache)
        self.layers, self.cross_layers = self._half.layers, [] if cross is None else cross.layers
        used = [layer for layer in self.layers if has_keys(layer)]
        lengths = {int(layer.get_seq_length()) for layer in used or filter(recurrent_states, self.layers)}
        if len(lengths) != 1 or any(layer.keys.ndim != 4 for layer in used):
            raise NotReplayable("it has no static cache, as its layers do not all hold one key for each token")
        self.mirror: Mirror | None = None
        self._stand_ins = self._half.layers = [_StandIn(layer, *lengths) for layer in self.layers]
        self._counted = [each for each in self._stand_ins if has_keys(each.layer) or recurrent_states(each.layer)]

    @property
    def length(self) -> int:
        return self._counted[0].length

    @property
    def rows(self) -> int:
        layer = self._counted[0].layer
        return len((_keys_and_values(layer) or recurrent_states(layer))[0])

    def advance(self, count: int) -> None:
        for stand_in in self._counted:
            stand_in.length += count

    def layout(self) -> list[Any]:
        """All that a mirror must have in common with the cache, but for lengths."""
        layout = []
        for layer in (*self.layers, *self.cross_layers):
            shapes = [(each.shape[:2], each.shape[3:], each) for each in _keys_and_values(layer)]
            shapes += [(each.shape, (), each) for each in recurrent_states(layer)]
            layout.append([getattr(layer, "is_sliding", 0), *((*sizes, t.dtype, t.device) for *sizes, t in shapes)])
        return layout

    def fill(self, mirror: "Mirror") -> None:
        """What an earlier call left is zeroed: masked keys still take part in the arithmetic, and may be NaN."""
        for stand_in, twin in zip(self._stand_ins, mirror.layers):
            for source, buffer in zip(_keys_and_values(stand_in.layer), _keys_and_values(twin)):
                start = max(self.length - source.shape[2], 0)
                if source.data_ptr() != buffer.data_ptr():  # or else it is a view of the buffer
                    buffer[:, :, :start].zero_()
                    buffer[:, :, start : self.length].copy_(source[:, :, : self.length - start])
                buffer[:, :, self.length :].zero_()
            for source, buffer in zip(recurrent_states(stand_in.layer), recurrent_states(twin)):
                buffer.copy_(source)
            stand_in.twin = twin
        for layer, twin in zip(self.cross_layers, mirror.cross_layers):
            for source, buffer in zip(_keys_and_values(layer), _keys_and_values(twin)):
                buffer.zero_()[:, :, : source.shape[2]].copy_(source)
        self.mirror = mirror

    def end(self, copies_back: bool = True) -> None:
        self._half.layers = self.layers
        for stand_in in self._counted if copies_back and self.mirror is not None else ():
            stand_in.copy_back()


def _view(name: str) -> Any:
    """Rows of a batch are shifted through this."""

    def read(stand_in: Any) -> torch.Tensor:
        return getattr(stand_in.twin, name)[:, :, : stand_in.length]

    def write(stand_in: Any, states: torch.Tensor) -> None:
        stand_in.length = states.shape[2]
        read(stand_in).copy_(states)

    return property(read, write)


class _StandIn(DynamicLayer):
    twin: Any = None
    keys, values = _view("keys"), _view("values")

    def __init__(self, layer: Any, length: int) -> None:
        self.layer, self.is_sliding, self.is_initialized = layer, getattr(layer, "is_sliding", False), has_keys(layer)
        self.length = self._cropped_at = length if self.is_initialized or recurrent_states(layer) else 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def get_seq_length(self) -> int:
        return self.length

    def crop(self, tokens_to_remove: int) -> None:
        self.length = self._cropped_at = max(self.length + tokens_to_remove, 0)

    def copy_back(self) -> None:
        layer = self.layer
        for state, buffer in zip(recurrent_states(layer), recurrent_states(self.twin)):
            state.copy_(buffer)
        if isinstance(layer, StaticLayer):
            CacheLayerMixin.reset(layer)
            if layer.is_sliding:
                layer.cumulative_length_int = 0
            layer.update(self.keys, self.values)
        elif self.is_initialized and self.is_sliding:
            start = max((self._cropped_at if layer.record_past else self.length) - layer.sliding_window + 1, 0)
            layer.cumulative_length = self.length
            layer.keys, layer.values = self.keys[:, :, start:].clone(), self.values[:, :, start:].clone()
        elif self.is_initialized:
            layer.keys, layer.values = self.keys, self.values  # views, until the call ends


class Mirror:
    """A sliding layer keeps all keys here, and leaves the window to the mask. Upstream's counts in Python."""

    def __init__(self, loan: Loan, capacity: int, cross_length: int) -> None:
        self.capacity, self.cross_length, self._length = capacity, cross_length, -1
        # One tensor per GPU has the lengths of all its layers, so that one call moves them back.
        counts = Counter(layer.keys.device for layer in loan.layers if has_keys(layer))
        self._lengths = {gpu: torch.zeros(count, dtype=torch.long, device=gpu) for gpu, count in counts.items()}
        free = {gpu: list(lengths.unbind()) for gpu, lengths in self._lengths.items()}
        self.layers = [_twin(layer, capacity, free) for layer in loan.layers]
        self.cross_layers = [_cross_twin(layer, cross_length) for layer in loan.cross_layers]
        self.cache = _cache_of(self.layers)
        if type(loan.cache) is EncoderDecoderCache:
            self.cache = EncoderDecoderCache(self.cache, _cache_of(self.cross_layers))
        self.states = [state for layer in self.layers for state in recurrent_states(layer)]

    def seek(self, length: int) -> None:
        if length != self._length:
            for lengths in self._lengths.values():
                lengths.fill_(length)
        self._length = -1  # until the step has ended

    def arrive(self, length: int) -> None:
        self._length = length

    def written_by_step(self, columns: slice) -> list[torch.Tensor]:
        """Views of all that a step changes which fills `columns`."""
        keys_and_values = [buffer[:, :, columns] for layer in self.layers for buffer in _keys_and_values(layer)]
        return keys_and_values + self.states

    def bookmark(self, columns: slice) -> Callable[[], None]:
        """Goes to the start of the step that fills `columns`, and returns a function that undoes that step."""
        views = self.written_by_step(columns)
        saved = [view.clone() for view in views]
        self.seek(columns.start)

        def start_over() -> None:
            self.seek(columns.start)
            for view, before in zip(views, saved):
                view.copy_(before)

        return start_over

    @property
    def position(self) -> torch.Tensor:
        """The number of tokens held, on a GPU."""
        return next(iter(self._lengths.values()))[0] if self._lengths else self.states[-1]


def _cache_of(layers: list[Any]) -> Any:
    cache = DynamicCache()
    cache.layers = layers
    return cache


def _twin(layer: Any, capacity: int, free_lengths: dict[torch.device, list[torch.Tensor]]) -> Any:
    if not has_keys(layer):
        return copy.deepcopy(layer)
    is_hybrid = isinstance(layer, LinearAttentionLayer)
    twin: Any = (LinearAttentionAndStaticFullAttentionLayer if is_hybrid else StaticLayer)(capacity)
    if is_hybrid:
        vars(twin).update(copy.deepcopy({name: getattr(layer, name) for name in RECURRENT_FIELDS}))
    twin.keys, twin.values = (_buffer(states, capacity) for states in (layer.keys, layer.values))
    twin.device, twin.is_sliding, twin.is_initialized = layer.keys.device, layer.is_sliding, True
    twin.cumulative_length = free_lengths[twin.device].pop(0)
    if can_share(layer):  # at once, which frees its own tensors before the next layer's buffers are made
        share(layer, twin)
    return twin


def _cross_twin(layer: Any, length: int) -> Any:
    twin = DynamicLayer()
    if has_keys(layer):
        twin.keys, twin.values = (_buffer(states, length or states.shape[2]) for states in (layer.keys, layer.values))
        twin.device, twin.is_initialized = layer.keys.device, True
    return twin


def _buffer(states: torch.Tensor, length: int) -> torch.Tensor:
    return states.new_empty(*states.shape[:2], length, states.shape[3])
