"""
Lets a module compute with the outputs of children that sit on different devices, and with weights that are offloaded.

Accelerate's hooks move a module's inputs, which does nothing for a parent's own arithmetic: a residual add, a merge of
features, a loss. Such parents run under `AlignOperands`, which is suspended in each child that is whole on a device.
"""

import functools
import os
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import nn

from .hooks import Hooked, compute_devices, device_hook, has_offloaded_weights, hook_device, models_in, own_tensors
from .offload.calls import fetch_in_forward
from .peft_guard import guard_peft_if_imported
from .repair import aim_hooks_at_weights
from .scopes import Aligned, ClassMethod, Scope, Suspended, is_active, new_net, unscoped, without_alignment


OFF_SWITCH = "TRANSFORMERS_DEVICE_SAFETY_NET"
SPREAD = "_spread_over_devices"


@dataclass
class Spread:
    """Marks a model that has the net, and each model inside it, for their methods other than `forward`."""

    # `remove_hook_from_module` deletes the attributes that have this mark.
    _accelerate_added_attribute = True
    is_on_one_device: bool = False
    has_offloaded_weights: bool = False
    methods_that_needed_the_net: set[str] = field(default_factory=set)


class _AlignedModel(Aligned):
    """Fits the net anew when the model has another hook, as after `add_hook_to_module`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hook = getattr(self.module, "_hf_hook", None)
        if hook is None:  # someone kept a reference
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_compiling():
            return super().__call__(*args, **kwargs)
        if self.refit():
            return cast(Hooked, self.module)._old_forward(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def refit(self) -> bool:
        """Returns whether a new net has taken the place of this one."""
        if hasattr(self.module._hf_hook, "_has_safety_net") or self.module._old_forward is not self:
            return False
        with without_alignment():
            aim_hooks_at_weights(self.module)
            install(self.module)
        return True


def has_net(model: nn.Module) -> bool:
    return isinstance(vars(model).get("_old_forward"), _AlignedModel)


def _net_of(model: nn.Module) -> _AlignedModel:
    """For a model that `has_net`."""
    return vars(model)["_old_forward"]


def spread_of(model: nn.Module) -> Spread | None:
    return model.__dict__.get(SPREAD)


def refit(model: nn.Module) -> None:
    """What a forward does first, for a model that was given another hook since its last one."""
    if has_net(model):
        _net_of(model).refit()


def covering(model: nn.Module) -> AbstractContextManager:
    """The net, if `model` has one, for code that computes with its parts outside any forward."""
    if not has_net(model) or is_active():
        return nullcontext()
    return new_net(_net_of(model).fetches)


def install_at_next_call(model: nn.Module) -> None:
    """For a model that is being given hooks, from its root down."""
    if not has_net(model):
        net = _AlignedModel(model, "_old_forward", fetches=has_offloaded_weights(model))
        cast(Hooked, model)._old_forward = net
        for submodel in models_in(model):
            vars(submodel)[SPREAD] = Spread(has_offloaded_weights=has_offloaded_weights(submodel))


def install(model: nn.Module, cut_blocks: Collection[nn.Module] = ()) -> None:
    """Fits the net to the hooks that `model` has now, in place of any earlier one."""
    uninstall(model)
    is_switched_off = os.environ.get(OFF_SWITCH, "1").strip().lower() in ("0", "false", "no", "off")
    if has_offloaded_weights(model):
        watch_new_parts()
    elif is_switched_off:
        return
    _wrap(model, cut_blocks, seen=set())
    cast(Hooked, model)._hf_hook._has_safety_net = True
    for submodel in models_in(model):
        is_offloaded = has_offloaded_weights(submodel)
        is_on_one_device = not is_offloaded and len(compute_devices(submodel)) == 1
        vars(submodel)[SPREAD] = Spread(is_on_one_device, is_offloaded)


def _is_whole(module: nn.Module) -> bool:
    """Whether a hook moves the inputs of `module` to the one device where all of it is."""
    if (hook := device_hook(module)) is None:
        return False
    if type(module) is nn.ModuleList and all(map(device_hook, module.children())):  # only its items are called
        return False
    device = hook_device(hook)
    for part in module.modules():
        # Set by a module that gets tensors which no hook can move, or a device as an argument.
        if getattr(part, "_mixes_devices", False):
            return False
        if (part_hook := device_hook(part)) is not None and hook_device(part_hook) != device:
            return False
        if any(tensor.device != device and not tensor.is_meta for tensor in own_tensors(part)):
            return False
    return True


def _wrap(module: nn.Module, cut_blocks: Collection[nn.Module], seen: set[nn.Module]) -> None:
    if module in seen:
        return
    is_root = not seen
    is_hooked = "_hf_hook" in vars(module)
    seen.add(module)
    has_parts = module._modules or module._parameters or module._buffers or hasattr(module, "_mixes_devices")
    fetches = False
    if is_root or (has_parts and not _is_whole(module)):
        fetches = has_offloaded_weights(module)
        # Under the hook, so that it outlasts a change of hook.
        name = "_old_forward" if is_hooked else "forward"
        if not is_root and getattr(device_hook(module), "fetches", False):
            fetch_in_forward(module)
        else:
            scope = _AlignedModel if is_root else Aligned
            setattr(module, name, scope(module, name, module in cut_blocks, fetches))
        for child in module.children():
            _wrap(child, cut_blocks, seen)
    # A weight that is passed to a module must travel under the net, or autograd would keep its copy.
    if is_hooked and not is_root and not fetches:
        module.forward = Suspended(module.forward)


@functools.cache
def watch_new_parts() -> None:
    nn.modules.module.register_module_module_registration_hook(_cover_new_part)


def _cover_new_part(parent: nn.Module, name: str, part: nn.Module | None) -> None:
    """A part that is put around an offloaded one, as an adapter's layer is, has its own weights in RAM too."""
    guard_peft_if_imported()
    scope = vars(parent).get("_old_forward") or vars(parent).get("forward")
    if not isinstance(scope, Aligned) or not scope.fetches or part is None:
        return
    if "forward" not in vars(part) and has_offloaded_weights(part):
        part.forward = Aligned(part, "forward", fetches=True)


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(SPREAD, None)
        for name, method in list(vars(module).items()):
            if isinstance(method, Scope):
                method = unscoped(method.__wrapped__)
                if not isinstance(method, ClassMethod):
                    setattr(module, name, method)
                elif method.name == name:
                    delattr(module, name)
                else:  # a later hook has taken it for `_old_forward`
                    setattr(module, name, method.__wrapped__)
