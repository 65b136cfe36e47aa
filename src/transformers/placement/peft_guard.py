"""
Keeps PEFT from changing where an offloaded model's weights are. It has no switch for that, so we wrap its names.

When it loads an adapter and `hf_device_map` has "cpu" or "disk", PEFT removes the hooks and dispatches by "auto", to
mend `meta` weights. Ours need no mending.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .formats import format_of
from .hooks import device_hook, models_in


REDISPATCHING_FUNCTIONS = {
    "peft.peft_model": ("remove_hook_from_submodules", "dispatch_model", "add_hook_to_module"),
    "peft.mixed_model": ("remove_hook_from_submodules",),
}


def guard_peft_if_imported() -> None:
    """For what PEFT does first: it reads `hf_device_map`, or puts a layer around one of the model's."""
    # Dynamo ignores `functools.cache`, and would wrap PEFT's functions once more.
    if torch.compiler.is_compiling():
        return
    if all(module in sys.modules for module in REDISPATCHING_FUNCTIONS):
        _guard()


def guard_peft_for_hqq() -> None:
    """PEFT's merge drops the biases of HQQ's layers, also in a model that was never placed."""
    if "hqq" in sys.modules:
        guard_peft_if_imported()


@functools.cache
def _guard() -> None:
    from . import learned_prompts

    learned_prompts.cover(sys.modules["peft.peft_model"])
    for module_name, names in REDISPATCHING_FUNCTIONS.items():
        module = sys.modules[module_name]
        for name in names:
            setattr(module, name, _unless_placed(getattr(module, name)))
    tuners: Any = sys.modules["peft.tuners.tuners_utils"]
    tuners.onload_layer = _merging_in_place(tuners.onload_layer)
    wrapper = sys.modules["peft.utils.other"].AuxiliaryTrainingWrapper
    wrapper._create_new_hook = _keeping_our_hook(wrapper._create_new_hook)


def _merging_in_place(onload_layer: Callable[..., Any]) -> Callable[..., Any]:
    """PEFT merges and unmerges each layer in this context."""
    from .offload.edits import replacing_base_layer, rewriting_on_disk

    @contextmanager
    def onload(layer: Any) -> Iterator[None]:
        # PEFT enters it for every module, and one without adapters may be all of the model.
        edited = layer.get_base_layer() if hasattr(layer, "get_base_layer") else nn.Module()
        own = format_of(edited)
        if own is not None and own.is_replaced_by_a_merge:
            editing = replacing_base_layer(layer, own)
        else:
            editing = rewriting_on_disk(edited)
        with onload_layer(layer), editing:
            yield

    return onload


def _keeping_our_hook(create_new_hook: Callable[..., Any]) -> Callable[..., Any]:
    """For the copy of a module in `modules_to_save`. The hook that PEFT would build takes its weights to the GPU."""

    def create(wrapper: nn.Module, old_hook: Any) -> Any:
        return copy.copy(old_hook) if getattr(old_hook, "fetches", False) else create_new_hook(wrapper, old_hook)

    return create


def _unless_placed(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        has_map = any("hf_device_map" in vars(part) for part in models_in(model))
        has_meta_weights = any(getattr(device_hook(part), "offload", False) for part in model.modules())
        if has_map and not has_meta_weights:
            return model
        return function(model, *args, **kwargs)

    return call
