"""
Redirects a call's own cache to the static cache, for as long as steps are replayed.

A call prefills its own cache as ever. The contents move to the static cache for the replayed steps, and back for any
other pass. So what a call returns is the kind of cache that it would be without replay, and is the caller's alone.
"""

from typing import Any

import torch

from ....cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
)
from .cache_layers import (
    Layer,
    LayerLayout,
    cross_attention_cache,
    has_keys,
    holds_tokens,
    is_sliding,
    keys_and_values,
    keys_of,
    layout_of,
    length_of,
    recurrent_states,
    self_attention_cache,
    values_of,
)
from .obstacles import NotReplayable, cache_obstacle
from .static_cache import ReplayStaticCache


class CacheRedirect:
    """Until `end`, the cache has proxies in the place of its layers. `layers` and `cross_layers` are its own."""

    def __init__(self, cache: Cache) -> None:
        if reason := cache_obstacle(cache):
            raise NotReplayable(reason)
        self.cache = cache
        self._self_attention = self_attention_cache(cache)
        cross_attention = cross_attention_cache(cache)
        self.is_encoder_decoder = cross_attention is not None
        self.layers: list[Layer] = self._self_attention.layers
        self.cross_layers: list[Layer] = [] if cross_attention is None else cross_attention.layers
        self.static_cache: ReplayStaticCache | None = None  # until `move_into`

        length = _common_length(self.layers)
        self._proxies = [_ProxyLayer(layer, length) for layer in self.layers]
        self._proxies_with_tokens = [proxy for proxy in self._proxies if holds_tokens(proxy.layer)]
        self._self_attention.layers = list(self._proxies)

    @property
    def length(self) -> int:
        return self._proxies_with_tokens[0].length

    @property
    def rows(self) -> int:
        layer = self._proxies_with_tokens[0].layer
        tensors = keys_and_values(layer) or recurrent_states(layer)
        return len(tensors[0])

    def next_columns(self, count: int) -> slice:
        """The columns of the static cache that a step of `count` tokens would fill."""
        return slice(self.length, self.length + count)

    def has_room_for(self, count: int) -> bool:
        """Whether the contents are in a static cache that can take `count` more tokens."""
        return self.static_cache is not None and self.length + count <= self.static_cache.capacity

    def layout(self) -> list[LayerLayout]:
        return [layout_of(layer) for layer in (*self.layers, *self.cross_layers)]

    def encoder_lengths(self) -> list[int]:
        """The number of keys in each layer of cross-attention."""
        return [keys_of(layer).shape[2] for layer in self.cross_layers if has_keys(layer)]

    def advance(self, count: int) -> None:
        """Notes that a step has added `count` tokens to the static cache."""
        for proxy in self._proxies_with_tokens:
            proxy.advance(count)

    def move_into(self, static_cache: ReplayStaticCache) -> None:
        """Copies the contents, and zeroes the rest: masked keys still take part in the arithmetic, and may be NaN."""
        for proxy, static_layer in zip(self._proxies, static_cache.layers):
            proxy.move_into(static_layer, self.length)
        for layer, static_layer in zip(self.cross_layers, static_cache.cross_layers):
            for source, buffer in zip(keys_and_values(layer), keys_and_values(static_layer)):
                buffer.zero_()
                buffer[:, :, : source.shape[2]].copy_(source)
        self.static_cache = static_cache

    def end(self, copies_back: bool = True) -> None:
        """Gives the cache its own layers again. With `copies_back`, they get what the replayed steps have added."""
        self._self_attention.layers = self.layers
        if copies_back and self.static_cache is not None:
            for proxy in self._proxies_with_tokens:
                proxy.copy_back()


def _common_length(layers: list[Layer]) -> int:
    """The number of tokens that each layer has seen."""
    attention_layers = [layer for layer in layers if has_keys(layer)]
    recurrent_layers = [layer for layer in layers if recurrent_states(layer)]
    lengths = {length_of(layer) for layer in attention_layers or recurrent_layers}
    if len(lengths) != 1 or any(keys_of(layer).ndim != 4 for layer in attention_layers):
        raise NotReplayable("it has no static cache, as its layers do not all hold one key for each token")
    return lengths.pop()


def _keys_before_window(layer: Layer) -> int:
    """How many keys a sliding layer has kept since its last crop, in case it is taken back."""
    if not isinstance(layer, DynamicSlidingWindowLayer) or not has_keys(layer):
        return 0
    return max(keys_of(layer).shape[2] - layer.sliding_window + 1, 0)


class _ProxyLayer(DynamicLayer):
    """
    Shows a static layer as a dynamic one: it counts tokens in Python, and its keys and values end at that count.

    The decoding loop reads its length, crops it and shifts its rows. All else comes from `layer`, the call's own.
    """

    def __init__(self, layer: Layer, length: int) -> None:
        self.layer = layer
        self.is_sliding = is_sliding(layer)
        self.is_initialized = has_keys(layer)
        self.length = length if holds_tokens(layer) else 0
        self._length_after_crop = self.length - _keys_before_window(layer)
        self._static_layer: Layer | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    @property
    def keys(self) -> torch.Tensor:
        if self._static_layer is None:
            return keys_of(self.layer)
        return keys_of(self._static_layer)[:, :, : self.length]

    @keys.setter
    def keys(self, keys: torch.Tensor) -> None:
        self.length = keys.shape[2]
        self.keys.copy_(keys)

    @property
    def values(self) -> torch.Tensor:
        if self._static_layer is None:
            return values_of(self.layer)
        return values_of(self._static_layer)[:, :, : self.length]

    @values.setter
    def values(self, values: torch.Tensor) -> None:
        self.length = values.shape[2]
        self.values.copy_(values)

    def get_seq_length(self) -> int:
        return self.length

    def crop(self, tokens_to_remove: int) -> None:
        """As upstream's, it takes a negative number."""
        self.length = max(self.length + tokens_to_remove, 0)
        self._length_after_crop = self.length

    def advance(self, count: int) -> None:
        self.length += count

    def move_into(self, static_layer: Layer, length: int) -> None:
        """Copies the layer's contents so that its keys end at column `length`, and zeroes all other columns."""
        for source, buffer in zip(keys_and_values(self.layer), keys_and_values(static_layer)):
            start = max(length - source.shape[2], 0)  # a sliding layer has dropped the keys before this
            is_view_of_buffer = source.data_ptr() == buffer.data_ptr()
            if not is_view_of_buffer:
                buffer[:, :, :start].zero_()
                buffer[:, :, start:length].copy_(source[:, :, : length - start])
            buffer[:, :, length:].zero_()
        for source, buffer in zip(recurrent_states(self.layer), recurrent_states(static_layer)):
            buffer.copy_(source)
        self._static_layer = static_layer

    def copy_back(self) -> None:
        """Leaves the call's own layer as plain steps would have."""
        assert self._static_layer is not None
        layer = self.layer
        for state, buffer in zip(recurrent_states(layer), recurrent_states(self._static_layer)):
            state.copy_(buffer)
        if isinstance(layer, StaticLayer):
            self._refill(layer)
        elif self.is_initialized and isinstance(layer, DynamicSlidingWindowLayer):
            self._copy_window(layer)
        elif self.is_initialized and isinstance(layer, DynamicLayer):
            # These stay views until the call ends.
            layer.keys = self.keys
            layer.values = self.values

    def _refill(self, layer: StaticLayer) -> None:
        CacheLayerMixin.reset(layer)  # its own `reset` would also clear its recurrent states
        if isinstance(layer, StaticSlidingWindowLayer):
            layer.cumulative_length_int = 0
        layer.update(self.keys, self.values)

    def _copy_window(self, layer: DynamicSlidingWindowLayer) -> None:
        # While drafted tokens may be taken back, a layer also keeps all keys since its last crop.
        window_end = self._length_after_crop if layer.record_past else self.length
        start = max(window_end - layer.sliding_window + 1, 0)
        keys = self.keys[:, :, start:].clone()
        values = self.values[:, :, start:].clone()
        layer.cumulative_length = self.length
        layer.keys = keys
        layer.values = values
