"""What a model keeps from call to call: one static cache and its graphs. They are freed with the model."""

import threading
import weakref
from collections.abc import Iterable, MutableMapping
from typing import NamedTuple

import torch
from torch import nn

from ....placement.offload.watching import unnoticed
from .buffers import BufferSpec, GraphKey
from .cache_layers import LayerLayout
from .capacity import MAX_WASTE, cross_capacity_for, rounded
from .failure import Failure
from .recording import Recording
from .redirect import CacheRedirect
from .static_cache import ReplayStaticCache


MAX_GRAPHS = 12

_graph_caches: "weakref.WeakKeyDictionary[nn.Module, dict[str, GraphCache]]" = weakref.WeakKeyDictionary()
_graph_caches_lock = threading.Lock()


def graph_cache_of(model: nn.Module, role: str) -> "GraphCache":
    """A model has one for each `role` that it plays: "target" or "draft"."""
    with _graph_caches_lock:
        by_role = _graph_caches.setdefault(model, {})
        return by_role.setdefault(role, GraphCache())


class _CacheLayout(NamedTuple):
    """What a call's cache must have in common with the one for which the static cache was built."""

    layers: list[LayerLayout]
    encoder_lengths: list[int]  # empty if the encoder's keys may be padded


class GraphCache:
    """A call holds the lock `in_use` while it uses this. `padded_length` is an encoder's if it may be padded, or 0."""

    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self.failure: Failure | None = None
        self.recordings: dict[GraphKey, Recording] = {}
        # Graphs share the buffers for their inputs. Each lasts as long as a graph reads it.
        self.buffers: MutableMapping[BufferSpec, torch.Tensor] = weakref.WeakValueDictionary()
        self._static_cache: ReplayStaticCache | None = None
        self._layout: _CacheLayout | None = None
        self._watched_weights: list[weakref.ref[torch.UntypedStorage]] = []

    @property
    def has_static_cache(self) -> bool:
        return self._static_cache is not None

    @property
    def static_cache(self) -> ReplayStaticCache:
        assert self._static_cache is not None
        return self._static_cache

    def clear(self) -> None:
        """Drops the static cache and all graphs."""
        self._static_cache = None
        self._layout = None
        self.recordings = {}
        self.buffers = weakref.WeakValueDictionary()

    def clear_when_freed(self, weights: Iterable[torch.Tensor]) -> None:
        """Clears this once the memory of any of `weights` is freed, as when the model leaves its GPU."""
        weak_self = weakref.ref(self)

        def on_freed(_: object) -> None:
            graph_cache = weak_self()
            if graph_cache is not None and not graph_cache.in_use.locked():
                graph_cache.clear()

        with unnoticed():
            self._watched_weights = [weakref.ref(weight.untyped_storage(), on_freed) for weight in weights]

    def fits(self, redirect: CacheRedirect, step_end: int, capacity: int, padded_length: int) -> bool:
        """Whether the static cache serves a step that ends at `step_end`, where a new one would have `capacity`."""
        if _layout_of(redirect, padded_length) != self._layout:
            return False
        if not step_end <= self.static_cache.capacity <= MAX_WASTE * capacity:
            return False
        if not padded_length:
            return True
        return padded_length < self.static_cache.cross_capacity <= MAX_WASTE * rounded(padded_length)

    def rebuild(self, redirect: CacheRedirect, capacity: int, padded_length: int) -> None:
        """Replaces the static cache, and drops all graphs."""
        self.clear()
        cross_capacity = cross_capacity_for(padded_length) if padded_length else 0
        with torch.inference_mode(False), torch.no_grad():
            self._static_cache = ReplayStaticCache(
                redirect.layers, redirect.cross_layers, redirect.is_encoder_decoder, capacity, cross_capacity
            )
        self._layout = _layout_of(redirect, padded_length)

    def add(self, key: GraphKey, recording: Recording) -> None:
        self.recordings[key] = recording
        if len(self.recordings) > MAX_GRAPHS:
            oldest = next(iter(self.recordings))
            del self.recordings[oldest]

    def distrust_all(self) -> None:
        for recording in self.recordings.values():
            recording.distrust()

    def drop_untrusted(self) -> None:
        self.recordings = {key: recording for key, recording in self.recordings.items() if recording.is_trusted}

    def remember_failure(self, failure: Failure) -> None:
        self.failure = failure

    def forget_failure(self) -> None:
        self.failure = None


def _layout_of(redirect: CacheRedirect, padded_length: int) -> _CacheLayout:
    encoder_lengths = [] if padded_length else redirect.encoder_lengths()
    return _CacheLayout(redirect.layout(), encoder_lengths)
