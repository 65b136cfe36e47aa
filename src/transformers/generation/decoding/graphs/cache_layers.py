"""Reads the layers of upstream's caches, whatever their kind. Keys and values are [rows, heads, tokens, width]."""

from typing import NamedTuple, TypeAlias, cast

import torch

from ....cache_utils import (
    Cache,
    CacheLayerMixin,
    DummyLayer,
    EncoderDecoderCache,
    LinearAttentionCacheLayerMixin,
    LinearAttentionLayer,
)


Layer: TypeAlias = CacheLayerMixin | LinearAttentionCacheLayerMixin | DummyLayer


class TensorLayout(NamedTuple):
    sizes: tuple[int, ...]  # without the number of tokens
    dtype: torch.dtype
    device: torch.device


class LayerLayout(NamedTuple):
    """All that a static layer must have in common with the layer whose contents it takes."""

    is_sliding: bool
    keys_and_values: list[TensorLayout]
    recurrent_states: list[TensorLayout]


def self_attention_cache(cache: Cache) -> Cache:
    if type(cache) is EncoderDecoderCache:
        return cache.self_attention_cache
    return cache


def cross_attention_cache(cache: Cache) -> Cache | None:
    if type(cache) is EncoderDecoderCache:
        return cache.cross_attention_cache
    return None


def is_sliding(layer: Layer) -> bool:
    return getattr(layer, "is_sliding", False)


def has_keys(layer: Layer) -> bool:
    return isinstance(layer, CacheLayerMixin) and layer.keys is not None and layer.keys.ndim > 1


def keys_of(layer: Layer) -> torch.Tensor:
    """The keys of a layer that is known to have some."""
    return cast(torch.Tensor, cast(CacheLayerMixin, layer).keys)


def values_of(layer: Layer) -> torch.Tensor:
    """The values of a layer that is known to have some."""
    return cast(torch.Tensor, cast(CacheLayerMixin, layer).values)


def keys_and_values(layer: Layer) -> list[torch.Tensor]:
    """Both tensors, or none if the layer has no keys."""
    if not has_keys(layer):
        return []
    return [keys_of(layer), values_of(layer)]


def recurrent_states(layer: Layer) -> list[torch.Tensor]:
    """The states of a recurrent layer, and last its count of tokens. Empty if the layer holds no state."""
    if not isinstance(layer, LinearAttentionLayer):
        return []
    slots = [*layer.conv_states.values(), *layer.recurrent_states.values()]
    states = [state for state in slots if state is not None]
    if not states:
        return []
    return [*states, layer.cumulative_length_linear]


def holds_tokens(layer: Layer) -> bool:
    return has_keys(layer) or bool(recurrent_states(layer))


def length_of(layer: Layer) -> int:
    """The number of tokens that a layer has seen. A static or recurrent layer counts on its GPU, so this waits."""
    return int(cast(CacheLayerMixin, layer).get_seq_length())


def layout_of(layer: Layer) -> LayerLayout:
    layout = LayerLayout(is_sliding(layer), keys_and_values=[], recurrent_states=[])
    for tensor in keys_and_values(layer):
        sizes = (*tensor.shape[:2], *tensor.shape[3:])
        layout.keys_and_values.append(TensorLayout(sizes, tensor.dtype, tensor.device))
    for tensor in recurrent_states(layer):
        layout.recurrent_states.append(TensorLayout(tuple(tensor.shape), tensor.dtype, tensor.device))
    return layout
