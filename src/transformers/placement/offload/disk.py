"""
Weights on "disk": CPU tensors over private mappings of files. The system reads their pages on demand, and drops them
again. An edit goes to a page of RAM, and never to the file.
"""

import copy
import itertools
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..formats.wrappers import largest_inner_tensor, rebuilt
from .copies import is_plain
from .folders import OwnFolder, writing_to
from .watching import unnoticed


# Where each mapping's successor is written, as after a cast. A folder lasts as long as it is in here.
_folders: "weakref.WeakKeyDictionary[torch.UntypedStorage, OwnFolder]" = weakref.WeakKeyDictionary()
_file_numbers = itertools.count()


def folder_of(tensor: Tensor) -> OwnFolder | None:
    """None unless `tensor` is on disk."""
    if not _folders or not tensor.is_cpu:
        return None
    values = largest_inner_tensor(tensor)
    with unnoticed():
        return _folders.get(values.untyped_storage()) if is_plain(values) else None


def is_on_disk(tensor: Tensor) -> bool:
    return folder_of(tensor) is not None


def written(values: Tensor, name: str, folder: OwnFolder) -> Tensor:
    """The same values, in a new file."""
    return rebuilt(values.detach().cpu(), lambda inner: _written_in_its_order(inner, name, folder))


def _written_in_its_order(values: Tensor, name: str, folder: OwnFolder) -> Tensor:
    """A kernel may depend on the strides, and a file holds only contiguous tensors."""
    order = values.dim_order()
    mapped = _written_together({name: values.permute(order)}, folder)[name]
    return mapped.permute([order.index(dimension) for dimension in range(values.ndim)]).detach()


def _written_together(tensors: dict[str, Tensor], folder: OwnFolder) -> dict[str, Tensor]:
    os.makedirs(folder, exist_ok=True)  # the user may have removed it
    path = os.path.join(folder, f"{next(_file_numbers)}.safetensors")
    with writing_to(folder, next(iter(tensors))):
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)
    files = Files({name: {"safetensors_file": path} for name in tensors}, folder)
    return {name: files.mapped(name) for name in tensors}


class Files:
    """Maps the weights of an index of safetensors files, as upstream's loader writes it."""

    def __init__(self, index: Mapping[str, Mapping[str, str]], folder: OwnFolder) -> None:
        self._index = index
        self._folder = folder
        self._opened: dict[str, Any] = {}

    def mapped(self, name: str) -> Tensor:
        path = self._index[name]["safetensors_file"]
        if path not in self._opened:
            self._opened[path] = safe_open(path, framework="pt")
        tensor = self._opened[path].get_tensor(self._index[name].get("weight_name", name))
        if os.path.dirname(path) == self._folder:
            # A mapping outlives the name of its file. Windows refuses, and the file then goes with its folder.
            with suppress(OSError):
                os.remove(path)
        _folders[tensor.untyped_storage()] = self._folder
        return tensor


def staying_on_disk(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For a cast. What it makes of a weight on disk is written before the next one is read."""

    def convert_and_write(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        folder = folder_of(tensor)
        if folder is None or not result.is_cpu or is_on_disk(result):
            return result
        return written(result, "cast", folder)

    return convert_and_write


def converted_for_saving(converter: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """
    A save gives all weights their checkpoint's form before it writes the first, and that copies fused experts. What a
    converter makes of weights on disk therefore waits on disk.
    """
    sources = itertools.chain.from_iterable(converter.collected_tensors.values())
    folder = next(filter(None, (folder_of(source) for source in sources if isinstance(source, Tensor))), None)
    results = converter.convert(*args, **kwargs)
    if folder is None:
        return results
    tensors = {name: result[0] if isinstance(result, list) else result for name, result in results.items()}
    in_ram = {name: tensor for name, tensor in tensors.items() if not is_on_disk(tensor)}
    return tensors | _written_together(in_ram, folder) if in_ram else tensors


class CopiedToDisk:
    """The first attribute of a model with weights on disk. `deepcopy` meets it before it would clone them into RAM."""

    ATTRIBUTE = "_copied_to_disk"
    # `remove_hook_from_module` deletes the attributes that have this mark.
    _accelerate_added_attribute = True

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @classmethod
    def attach(cls, model: nn.Module) -> None:
        model.__dict__ = {cls.ATTRIBUTE: cls(model)} | vars(model)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CopiedToDisk":
        for name, weight in self.model.named_parameters():
            folder = folder_of(weight)
            if folder is not None and id(weight) not in memo:
                memo[id(weight)] = _copy_on_disk(weight, name, folder, memo)
        return CopiedToDisk(copy.deepcopy(self.model, memo))


def _copy_on_disk(weight: Tensor, name: str, folder: OwnFolder, memo: dict[int, Any]) -> Tensor:
    values = written(weight, name, folder)
    if type(weight) is nn.Parameter or not is_plain(weight):
        return nn.Parameter(values, weight.requires_grad)
    twin = copy.deepcopy(weight, memo)  # with its class and its scales
    twin.data = values
    return twin
