"""Turns the keys and values of a dynamic layer into views of a static layer's, and back into tensors of its own."""

from typing import TypeGuard

import torch

from ....cache_utils import DynamicLayer, LinearAttentionAndFullAttentionLayer, StaticLayer
from .cache_layers import Layer, keys_of, length_of, values_of


def can_share(layer: Layer) -> TypeGuard[DynamicLayer]:
    """A sliding layer cannot, as it holds only its window. Nor can a static one, whose owner needs its buffers."""
    is_full_and_dynamic = type(layer) in (DynamicLayer, LinearAttentionAndFullAttentionLayer)
    return is_full_and_dynamic and length_of(layer) > 0


def fits(layer: DynamicLayer, static_layer: Layer) -> bool:
    """Whether `static_layer` can hold the keys and values of `layer`."""
    if not isinstance(static_layer, StaticLayer) or static_layer.is_sliding or static_layer.keys is None:
        return False
    return _fits(keys_of(layer), keys_of(static_layer)) and _fits(values_of(layer), values_of(static_layer))


def share(layer: DynamicLayer, static_layer: Layer) -> None:
    """Moves the keys and values of `layer` into `static_layer`, and leaves it views of them."""
    layer.keys = _move_into(keys_of(static_layer), keys_of(layer))
    layer.values = _move_into(values_of(static_layer), values_of(layer))


def unshare(layer: Layer, static_layer: Layer) -> None:
    """Gives `layer` a copy of what it has in `static_layer`."""
    if not isinstance(layer, DynamicLayer) or not isinstance(static_layer, StaticLayer):
        return
    if _is_view(layer.keys, static_layer.keys):
        layer.keys = keys_of(layer).clone()
    if _is_view(layer.values, static_layer.values):
        layer.values = values_of(layer).clone()


def _fits(tensor: torch.Tensor, buffer: torch.Tensor) -> bool:
    if tensor.dtype != buffer.dtype or tensor.device != buffer.device or tensor.ndim != buffer.ndim:
        return False
    length = tensor.shape[2]
    return tensor.shape == buffer[:, :, :length].shape


def _move_into(buffer: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Copies `tensor` to the start of `buffer`, unless it lies there already, and returns that view."""
    length = tensor.shape[2]
    view = buffer[:, :, :length]
    if tensor.data_ptr() != view.data_ptr():
        view.copy_(tensor)
    return view


def _is_view(tensor: torch.Tensor | None, buffer: torch.Tensor | None) -> bool:
    if tensor is None or buffer is None:
        return False
    return tensor.untyped_storage() is buffer.untyped_storage()
