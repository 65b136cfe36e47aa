"""
Keeps PEFT from placing an offloaded model anew.

When it loads an adapter and `hf_device_map` has "cpu" or "disk", PEFT removes the hooks and dispatches by "auto", to
mend `meta` weights. Ours need no mending, and PEFT has no switch for it. So three names in its modules are wrapped.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from .hooks import device_hook, models_in


REDISPATCHING_FUNCTIONS = {
    "peft.peft_model": ("remove_hook_from_submodules", "dispatch_model", "add_hook_to_module"),
    "peft.mixed_model": ("remove_hook_from_submodules",),
}


def guard_peft_if_imported() -> None:
    """For each read of `hf_device_map`, which is what PEFT does first."""
    if all(module in sys.modules for module in REDISPATCHING_FUNCTIONS):
        _guard()


@functools.cache
def _guard() -> None:
    for module_name, names in REDISPATCHING_FUNCTIONS.items():
        module = sys.modules[module_name]
        for name in names:
            setattr(module, name, _unless_placed(getattr(module, name)))


def _unless_placed(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        has_map = any("hf_device_map" in vars(part) for part in models_in(model))
        has_meta_weights = any(getattr(device_hook(part), "offload", False) for part in model.modules())
        if has_map and not has_meta_weights:
            return model
        return function(model, *args, **kwargs)

    return call
