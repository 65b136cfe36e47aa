"""The static cache that graphs read and write. Its tensors keep their addresses from call to call."""

import copy
from collections import Counter
from collections.abc import Callable

import torch

from ....cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    EncoderDecoderCache,
    LinearAttentionAndStaticFullAttentionLayer,
    LinearAttentionLayer,
    StaticLayer,
)
from . import key_views
from .cache_layers import Layer, has_keys, is_sliding, keys_and_values, keys_of, recurrent_states, values_of


RECURRENT_FIELDS = vars(LinearAttentionLayer()).keys()


class ReplayStaticCache:
    """
    Room for `capacity` tokens, in layers modelled on those of a call's cache. A token's place is called its column.

    Upstream's `StaticCache` does not serve, as its sliding layers count in Python. Here they keep all their keys, and
    leave the window to the mask. `cross_capacity` is the room for an encoder's keys, or 0 if they cannot be padded.
    """

    def __init__(
        self,
        layers: list[Layer],
        cross_layers: list[Layer],
        is_encoder_decoder: bool,
        capacity: int,
        cross_capacity: int,
    ) -> None:
        self.capacity = capacity
        self.cross_capacity = cross_capacity
        # One tensor per GPU has the lengths of all its layers, so that one kernel sets them.
        self._lengths = _length_counters(layers)
        self._known_length: int | None = None  # what those tensors hold, if the host knows it

        unused_counters = {gpu: list(lengths.unbind()) for gpu, lengths in self._lengths.items()}
        self.layers = [_static_layer(layer, capacity, unused_counters) for layer in layers]
        self.cross_layers = [_static_cross_layer(layer, cross_capacity) for layer in cross_layers]
        self.recurrent_states = [state for layer in self.layers for state in recurrent_states(layer)]

        self.model_input = _cache_of(self.layers)  # what the model gets as its cache
        if is_encoder_decoder:
            self.model_input = EncoderDecoderCache(self.model_input, _cache_of(self.cross_layers))

    @property
    def position(self) -> torch.Tensor:
        """The number of tokens held, on a GPU."""
        if not self._lengths:
            return self.recurrent_states[-1]  # the last layer's count
        lengths = next(iter(self._lengths.values()))
        return lengths[0]

    def begin_step(self, length: int) -> None:
        """Makes the next step write from column `length` on."""
        if length != self._known_length:
            for lengths in self._lengths.values():
                lengths.fill_(length)
        self._known_length = None

    def end_step(self, length: int) -> None:
        """Notes where a step has left the layers, so that a step that goes on from there needs no kernel for it."""
        self._known_length = length

    def written_by_step(self, columns: slice) -> list[torch.Tensor]:
        """Views of all that is changed by the step that fills `columns`."""
        views = [buffer[:, :, columns] for layer in self.layers for buffer in keys_and_values(layer)]
        return views + self.recurrent_states

    def begin_trial(self, columns: slice) -> Callable[[], None]:
        """Begins the step that fills `columns`, and returns a function that undoes that step."""
        views = self.written_by_step(columns)
        saved = [view.clone() for view in views]
        self.begin_step(columns.start)

        def undo() -> None:
            self.begin_step(columns.start)
            for view, before in zip(views, saved):
                view.copy_(before)

        return undo


def _length_counters(layers: list[Layer]) -> dict[torch.device, torch.Tensor]:
    layers_per_gpu = Counter(keys_of(layer).device for layer in layers if has_keys(layer))
    return {gpu: torch.zeros(count, dtype=torch.long, device=gpu) for gpu, count in layers_per_gpu.items()}


def _cache_of(layers: list[Layer]) -> Cache:
    cache = DynamicCache()
    cache.layers = layers
    return cache


def _static_layer(layer: Layer, capacity: int, unused_counters: dict[torch.device, list[torch.Tensor]]) -> Layer:
    if not has_keys(layer):
        return copy.deepcopy(layer)
    gpu = keys_of(layer).device
    static_layer = _empty_static_layer(layer, capacity)
    static_layer.keys = _buffer_like(keys_of(layer), capacity)
    static_layer.values = _buffer_like(values_of(layer), capacity)
    static_layer.device = gpu
    static_layer.is_sliding = is_sliding(layer)
    static_layer.is_initialized = True
    static_layer.cumulative_length = unused_counters[gpu].pop(0)
    # At once, which frees the layer's own tensors before the next layer's buffers are made.
    if key_views.can_share(layer):
        key_views.share(layer, static_layer)
    return static_layer


def _empty_static_layer(layer: Layer, capacity: int) -> StaticLayer:
    """It has no keys yet. If `layer` is also recurrent, it has a copy of that part."""
    if not isinstance(layer, LinearAttentionLayer):
        return StaticLayer(capacity)
    static_layer = LinearAttentionAndStaticFullAttentionLayer(capacity)
    recurrent_part = {name: getattr(layer, name) for name in RECURRENT_FIELDS}
    vars(static_layer).update(copy.deepcopy(recurrent_part))
    return static_layer


def _static_cross_layer(layer: Layer, cross_capacity: int) -> Layer:
    """A dynamic layer serves, since no step writes to it."""
    static_layer = DynamicLayer()
    if has_keys(layer):
        keys = keys_of(layer)
        values = values_of(layer)
        static_layer.keys = _buffer_like(keys, cross_capacity or keys.shape[2])
        static_layer.values = _buffer_like(values, cross_capacity or values.shape[2])
        static_layer.device = keys.device
        static_layer.is_initialized = True
    return static_layer


def _buffer_like(tensor: torch.Tensor, length: int) -> torch.Tensor:
    return tensor.new_empty(*tensor.shape[:2], length, tensor.shape[3])
