"""
Keys and values are held once: while a call runs, the full-attention layers of its cache are views of the static cache.

A plain pass still computes with tensors of its own, as without replay, but only one layer's at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ....cache_utils import Cache, DynamicCache
from ....utils import ModelOutput
from . import key_views
from .cache_layers import Layer, self_attention_cache
from .call_state import CallState
from .graph_cache import GraphCache


class KeySharing:
    """Knows which layers of one call's cache may be views of the static cache."""

    def __init__(self, graph_cache: GraphCache, call: CallState) -> None:
        self._graph_cache = graph_cache
        self._call = call
        self._layers: list[Layer] = []

    def track(self, layers: list[Layer]) -> None:
        """Notes the layers that `unshare` must look at."""
        self._layers = layers

    def forget(self) -> None:
        self._layers = []

    def run(self, cache: Cache, plain: Callable[[], ModelOutput]) -> ModelOutput:
        """Runs a plain pass, and moves each layer's keys into the static cache as soon as the pass has made them."""
        if not self._graph_cache.has_static_cache:
            return plain()
        cache = self_attention_cache(cache)
        self.track(getattr(cache, "layers", []))  # a draft may have no cache, or one of its own kind
        with _after_each_update(cache, self._share):
            return plain()

    def unshare(self) -> None:
        """Gives the call's cache a copy of its views. Where that fails, it keeps the static cache's memory."""
        if not self._layers or not self._graph_cache.has_static_cache:
            return
        try:
            for layer, static_layer in zip(self._layers, self._graph_cache.static_cache.layers):
                key_views.unshare(layer, static_layer)
        except torch.OutOfMemoryError:
            self._drop_static_cache()
        except BaseException:
            self._drop_static_cache()
            raise

    def _share(self, index: int) -> None:
        layer = self._layers[index]
        if not self._graph_cache.has_static_cache or not key_views.can_share(layer):
            return
        static_layers = self._graph_cache.static_cache.layers
        if index < len(static_layers) and key_views.fits(layer, static_layers[index]):
            key_views.share(layer, static_layers[index])
        else:
            self._drop_static_cache()  # the next step would replace it anyway

    def _drop_static_cache(self) -> None:
        self._call.clear()
        self._graph_cache.clear()


@contextmanager
def _after_each_update(cache: Cache, callback: Callable[[int], None]) -> Iterator[None]:
    """Calls back with the index of each layer of a dynamic cache that takes new keys."""
    if type(cache) is not DynamicCache or "update" in vars(cache):
        yield
        return

    def update(
        key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys_and_values = DynamicCache.update(cache, key_states, value_states, layer_idx, *args, **kwargs)
        callback(layer_idx)
        return keys_and_values

    attributes = vars(cache)
    try:
        attributes["update"] = update
        yield
    finally:
        attributes.pop("update", None)
