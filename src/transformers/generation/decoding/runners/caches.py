"""What stepping needs of upstream's caches and they lack, above all a way back from a pass that failed."""

from itertools import zip_longest
from typing import TypeAlias

from torch import Tensor
from torch.nn.functional import pad

from ....cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionCacheLayerMixin,
)


Layer: TypeAlias = CacheLayerMixin | LinearAttentionCacheLayerMixin
# For each layer, the counters that a pass moves by its number of tokens, one after another
Progress: TypeAlias = list[list[int | Tensor]]


def self_attention_of(cache: Cache) -> Cache:
    return getattr(cache, "self_attention_cache", cache)


def layers_of(cache: Cache) -> list[Layer]:
    return getattr(self_attention_of(cache), "layers", [])


def forgetful_layers(cache: Cache) -> list[Layer]:
    """Sliding and recurrent layers, which can go back only over what they have recorded."""
    return [layer for layer in layers_of(cache) if hasattr(layer, "record_past")]


def stop_recording(layer: Layer) -> None:
    layer.record_past = False
    for index, state in getattr(layer, "conv_states", {}).items():
        if state is not None:  # a recording layer does not pad a short text's state, and any other expects it padded
            layer.conv_states[index] = pad(state, (layer.conv_kernel_size[index] - state.shape[-1], 0))


def clear(cache: Cache) -> None:
    """Also forgets the batch size, which `reset` leaves to a recurrent layer."""
    cache.reset()
    for layer in layers_of(cache):
        for name in vars(layer).keys() & {"is_conv_states_initialized", "is_recurrent_states_initialized"}:
            setattr(layer, name, dict.fromkeys(getattr(layer, name), False))


def progress(cache: Cache) -> Progress:
    return [_counters(layer) for layer in layers_of(cache)]


def mend(cache: Cache, before: Progress, depth: int) -> bool:
    """
    After a pass that raised. Returns True if all `depth` layers had taken it. If only some had, they give it back.

    Where that cannot be done the cache is cleared, as an empty one can be continued and a torn one cannot.
    """
    layers = layers_of(cache)
    growth = [_growth(layer, before[index] if index < len(before) else []) for index, layer in enumerate(layers)]
    all_growth = set().union(*growth)
    if all_growth <= {0}:
        return False

    forgetful = forgetful_layers(cache)
    recording = [layer for layer in forgetful if layer.record_past]
    # Such a cache gets each layer only when the first pass reaches it.
    lacks_layers = len(layers) < depth and getattr(cache, "layer_class_to_replicate", None)
    if len(all_growth) == 1 and not lacks_layers and all(map(_has_recorded_its_states, recording)):
        return True

    is_recurrent = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers)
    has_torn_layer = any(len(counts) > 1 for counts in growth)
    if is_recurrent or recording != forgetful or has_torn_layer:
        clear(cache)
    else:
        for layer, counts in zip(layers, growth):
            layer.crop(-max(counts, default=0))
    return False


def _growth(layer: Layer, before: list[int | Tensor]) -> set[int]:
    """By how much its counters have moved."""
    return {int(now - then) for now, then in zip_longest(_counters(layer), before, fillvalue=0)}


def _has_recorded_its_states(layer: Layer) -> bool:
    in_use = getattr(layer, "is_recurrent_states_initialized", {})
    return all(layer.recurrent_states_history[index] for index, is_used in in_use.items() if is_used)


def _counters(layer: Layer) -> list[int | Tensor]:
    # `+ 0` copies a counter that is a tensor, without a wait for its device.
    counters = [layer.get_seq_length() + 0] if hasattr(layer, "get_seq_length") else []
    if isinstance(layer, LinearAttentionCacheLayerMixin):
        counters.append(layer.cumulative_length_linear + 0)
    elif type(layer) is DynamicLayer or (type(layer) is DynamicSlidingWindowLayer and layer.record_past):
        has_values = layer.values is not None and layer.values.numel()
        counters.append(layer.values.shape[-2] if has_values else 0)
    return counters
