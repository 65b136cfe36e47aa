"""Keeps a model's placement when upstream's code replaces some of its weights, or adds new ones."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ..hooks import execution_device
from . import disk, pinned


def edits_weights(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that replaces embeddings or a head. The new ones go where the old ones were."""

    @functools.wraps(method)
    def edit(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        before = dict(model.named_parameters(remove_duplicate=False))
        were_pinned = {name for name, weight in before.items() if pinned.is_pinned(weight)}
        folders = {name: disk.folder_of(weight) for name, weight in before.items()}
        del before  # a weight that is replaced is freed at once
        result = method(model, *args, **kwargs)
        for name, weight in model.named_parameters(remove_duplicate=False):
            folder = folders.get(name)
            if name in were_pinned and not pinned.is_pinned(weight):
                pinned.pin(weight, weight.device)
            elif folder is not None and not disk.is_on_disk(weight):
                weight.data = disk.written(weight, name, folder)
        return result

    return edit


def resident_map(model: nn.Module) -> dict[str, Any]:
    """The device map for an adapter's weights. Each lies beside its layer, but in RAM for the disk, and unpinned."""
    device_map = getattr(model, "hf_device_map", None) or {"": next(model.parameters()).device}
    host = next((weight.device for weight in model.parameters() if pinned.is_pinned(weight)), "cpu")
    if str(device_map.get("")) == "meta":  # accelerate offloads quantized weights
        return {"": execution_device(model)}
    return {name: host if str(place) in ("cpu", "disk") else place for name, place in device_map.items()}
