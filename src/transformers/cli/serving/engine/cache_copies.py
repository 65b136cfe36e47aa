"""Copies and measures the caches that are kept between requests."""

import copy

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ....cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer
from ....placement.cache_placement import move_layer


def copied(cache: Cache) -> Cache:
    """It shares the keys and values of the layers that never write into them."""
    layers = [layer for layer in cache.layers if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)]
    shared = {id(tensor): tensor for layer in layers for tensor in (layer.keys, layer.values) if tensor is not None}
    return copy.deepcopy(cache, shared)


def move_to_ram(cache: Cache) -> None:
    for layer in cache.layers:
        if getattr(layer, "device", None) is not None:
            move_layer(layer, torch.device("cpu"))


def can_go_back(cache: Cache) -> bool:
    """Whether it still has all that any start of its text needs. Sliding and recurrent layers do not."""
    return all(type(layer) is DynamicLayer for layer in cache.layers)


def size_of(cache: Cache) -> int:
    tensors = [leaf for layer in cache.layers for leaf in tree_leaves(vars(layer)) if isinstance(leaf, Tensor)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def bytes_per_token(cache: Cache) -> int:
    """Of its keys and values. Recurrent states do not grow."""
    states = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    return sum(each.nbytes // each.shape[-2] for each in states if each is not None and each.numel())
