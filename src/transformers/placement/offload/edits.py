"""Keeps a model's placement when upstream's code replaces some of its weights, or adds new ones."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..formats import Format
from ..hooks import device_hook, execution_device, hook_device, offloads
from ..moves import is_placed
from ..relocation import Weight, weights_of
from . import disk, pinned


def edits_weights(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that replaces embeddings or a head."""

    @functools.wraps(method)
    def edit(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with keeping_places(model):
            return method(model, *args, **kwargs)

    return edit


@contextmanager
def keeping_places(model: nn.Module, enabled: bool = True) -> Iterator[None]:
    """A tensor of a placed model that is replaced in here goes where the old one was."""
    if not enabled or not is_placed(model):
        yield
        return
    # Not the tensors themselves, so that one that is replaced is freed at once.
    places = {name: _Place(weight) for weight in weights_of(model) for name in weight.holders}
    yield
    for weight in weights_of(model):
        if weight.name in places:
            places[weight.name].receive(weight)


@contextmanager
def replacing_a_layers_weights(layer: nn.Module) -> Iterator[None]:
    """For new weights under other names. They go where the largest of the old ones was."""
    place = _Place(max(weights_of(layer), key=lambda weight: weight.size))
    yield
    for weight in weights_of(layer):
        if weight.is_large:
            place.receive(weight)


@contextmanager
def visiting_the_gpu(layer: nn.Module) -> Iterator[None]:
    """An offloaded layer lies on its GPU in here."""
    with keeping_places(layer):
        if offloads(layer):
            for weight in weights_of(layer):
                weight.send(hook_device(device_hook(layer)))
        yield


@contextmanager
def replacing_base_layer(adapter: Any, own: Format) -> Iterator[None]:
    """For a merge that quantizes a new layer. That is done on the GPU, which rounds otherwise than the CPU."""
    from accelerate.hooks import add_hook_to_module

    old = adapter.get_base_layer()
    places = {weight.name: _Place(weight) for weight in weights_of(adapter)}
    try:
        if offloads(old):
            for weight in weights_of(adapter):
                weight.send(hook_device(device_hook(old)))
        yield
    finally:
        if (new := adapter.get_base_layer()) is not old:
            own.complete_merged(old, new)
            if (hook := device_hook(old)) is not None:
                add_hook_to_module(new, copy.copy(hook))
        for weight in weights_of(adapter):
            if weight.name in places:
                places[weight.name].receive(weight)


class _Place:
    def __init__(self, weight: Weight) -> None:
        self._identity = id(weight.tensor)
        self._home = weight.origin
        self._folder = disk.folder_of(weight.tensor)
        self._pinned_to = weight.tensor.device if pinned.is_pinned(weight.tensor) else None

    def receive(self, weight: Weight) -> None:
        tensor = weight.tensor
        is_there = weight.origin == self._home and pinned.is_pinned(tensor) == (self._pinned_to is not None)
        if tensor.is_meta or str(self._home) == "meta":
            return
        if not is_there and type(tensor) is nn.Parameter and id(tensor) != self._identity:
            weight.hold(nn.Parameter(tensor.data, tensor.requires_grad))  # another model may hold that one
        if self._pinned_to is not None:
            weight.pin(self._pinned_to)
        elif not is_there:
            weight.target = self._home
            weight.move(self._folder)


@contextmanager
def rewriting_on_disk(layer: nn.Module) -> Iterator[None]:
    """For an edit of all of a layer's weights. Those on disk would stay in RAM after it, and are written anew."""
    folders = {weight: folder for weight in layer.parameters() if (folder := disk.folder_of(weight)) is not None}
    for weight in folders:
        weight.data = weight.data.clone()
    try:
        yield
    finally:
        for weight, folder in folders.items():
            weight.data = disk.written(weight, "merged", folder)


def resident_map(model: nn.Module) -> dict[str, Any]:
    """The device map for an adapter's weights. Each lies beside its layer, but in RAM for the disk, and unpinned."""
    device_map = getattr(model, "hf_device_map", None) or {"": next(model.parameters()).device}
    host = next((weight.device for weight in model.parameters() if pinned.is_pinned(weight)), "cpu")
    if str(device_map.get("")) == "meta":  # accelerate offloads quantized weights
        return {"": execution_device(model)}
    return {name: host if str(place) in ("cpu", "disk") else place for name, place in device_map.items()}
