"""
Keys and values are held once: while a call runs, the full-attention layers of its cache are views of the static cache.

A plain pass still computes with tensors of its own, as without replay, but only one layer's at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ....cache_utils import DynamicCache, DynamicLayer, LinearAttentionAndFullAttentionLayer, StaticLayer


def can_share(layer: Any) -> bool:
    """A sliding layer holds its window alone, and a static one has buffers that its owner relies on."""
    return type(layer) in (DynamicLayer, LinearAttentionAndFullAttentionLayer) and layer.get_seq_length() > 0


def fits(layer: Any, twin: Any) -> bool:
    """Whether the static layer `twin` can hold the keys and values of `layer`."""
    if not isinstance(twin, StaticLayer) or twin.is_sliding or twin.keys is None:
        return False
    return _fits(layer.keys, twin.keys) and _fits(layer.values, twin.values)


def share(layer: Any, twin: Any) -> None:
    """Moves the keys and values of `layer` into `twin`, and leaves it views of them."""
    layer.keys = _moved(layer.keys, twin.keys)
    layer.values = _moved(layer.values, twin.values)


def unshare(layer: Any, twin: Any) -> None:
    """Gives `layer` a copy of what it has in `twin`."""
    if isinstance(layer, DynamicLayer) and isinstance(twin, StaticLayer):
        layer.keys = _own(layer.keys, twin.keys)
        layer.values = _own(layer.values, twin.values)


@contextmanager
def after_each_update(cache: Any, callback: Callable[[int], None]) -> Iterator[None]:
    """Calls back with the index of each layer of a dynamic cache that takes new keys."""
    if type(cache) is not DynamicCache or "update" in vars(cache):
        yield
        return

    def update(key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        states = DynamicCache.update(cache, key_states, value_states, layer_idx, *args, **kwargs)
        callback(layer_idx)
        return states

    try:
        vars(cache)["update"] = update
        yield
    finally:
        vars(cache).pop("update", None)


def _fits(states: torch.Tensor, buffer: torch.Tensor) -> bool:
    is_alike = states.dtype == buffer.dtype and states.device == buffer.device and states.ndim == buffer.ndim
    return is_alike and states.shape == buffer[:, :, : states.shape[2]].shape


def _moved(states: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
    view = buffer[:, :, : states.shape[2]]
    if states.data_ptr() != view.data_ptr():
        view.copy_(states)
    return view


def _own(states: Any, buffer: Any) -> Any:
    is_view = states is not None and buffer is not None and states.untyped_storage() is buffer.untyped_storage()
    return states.clone() if is_view else states
