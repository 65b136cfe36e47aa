"""
Lets a module compute with the outputs of children that sit on different devices.

Accelerate's hooks move a module's inputs, which does nothing for a parent's own arithmetic: a residual add, a merge of
features, a loss. Such parents run under `AlignOperands`, which is suspended in each child that is whole on a device.
"""

import functools
import os
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from .hooks import compute_devices, device_hook, hook_device, models_in, offloads, own_tensors
from .offload.adoption import adopt, has_bare_meta
from .operands import AlignOperands
from .repair import aim_hooks_at_weights


OFF_SWITCH = "TRANSFORMERS_DEVICE_SAFETY_NET"
SPREAD = "_spread_over_devices"


@dataclass
class Spread:
    """Marks a model that has the net, and each model inside it, for their methods other than `forward`."""

    # `remove_hook_from_module` deletes the attributes that have this mark.
    _accelerate_added_attribute = True
    is_on_one_device: bool = False
    methods_that_needed_the_net: set[str] = field(default_factory=set)


class _Scope:
    """Stands in for a method of a module. It is an object, so that it is copied and pickled with the module."""

    # `remove_hook_from_module` deletes the attributes that have this mark.
    _accelerate_added_attribute = True
    __wrapped__: Callable[..., Any]

    def __init__(self, method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method, updated=())  # type: ignore[arg-type]


class _Suspended(_Scope):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        with _in_a_placed_part():
            return self.__wrapped__(*args, **kwargs)


class _ClassMethod:
    """Finds the method at each call, so that a later patch of the class is not missed."""

    __wrapped__: Callable[..., Any]

    def __init__(self, module: nn.Module, name: str) -> None:
        functools.update_wrapper(self, getattr(module, name), updated=())  # type: ignore[arg-type]
        self.module, self.name = module, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.module), self.name)(self.module, *args, **kwargs)


class _Aligned(_Scope):
    def __init__(self, module: nn.Module, name: str, needed: bool) -> None:
        super().__init__(vars(module).get(name) or _ClassMethod(module, name))
        self.module, self.needed = module, needed
        self.offloaded = _if_offloaded(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return self._run(*args, **kwargs)
        # Compiled code is left as it is, unless it is known to mix devices.
        return (torch.compiler.disable(self._run) if self.needed else self.__wrapped__)(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        with _in_a_placed_part():
            cover_checkpoint(self.module)
            with AlignOperands(self.offloaded) as mode:
                result = self.__wrapped__(*args, **kwargs)
        self.needed |= mode.was_needed
        return result


class _AlignedModel(_Aligned):
    """Fits the net anew when the model has another hook. PEFT dispatches its wrapper, and that is the only sign."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hook = getattr(self.module, "_hf_hook", None)
        if hook is None:  # someone kept a reference
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_compiling():
            return super().__call__(*args, **kwargs)
        if self.refit():
            return self.module._old_forward(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def refit(self) -> bool:
        """Returns whether a new net has taken the place of this one."""
        is_fitted = hasattr(self.module._hf_hook, "_has_safety_net")
        with without_alignment():
            if not is_fitted or (self.offloaded is not None and has_bare_meta(self.module)):
                adopt(self.module)
            if not is_fitted:
                aim_hooks_at_weights(self.module)
                install(self.module)
        return not is_fitted


class _AlignedCheckpoint(_Scope):
    """The backward pass runs a checkpointed function again, outside the forward that it belongs to."""

    _accelerate_added_attribute = False

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        mode = None if torch.compiler.is_compiling() else _get_current_function_mode()
        if not isinstance(mode, AlignOperands):
            return self.__wrapped__(function, *args, **kwargs)

        def aligned(*args: Any, **kwargs: Any) -> Any:
            with without_alignment(), mode:
                return function(*args, **kwargs)

        return self.__wrapped__(aligned, *args, **kwargs)


def cover_checkpoint(module: nn.Module) -> None:
    checkpoint = vars(module).get("_gradient_checkpointing_func")
    if checkpoint is not None and not isinstance(checkpoint, _AlignedCheckpoint):
        module._gradient_checkpointing_func = _AlignedCheckpoint(checkpoint)


def is_active() -> bool:
    return isinstance(_get_current_function_mode(), AlignOperands)


def note_needed() -> None:
    """Tells the active net that tensors had to be moved, although not by it."""
    _get_current_function_mode().was_needed = True


def without_alignment() -> AbstractContextManager:
    return _pop_mode_temporarily() if is_active() else nullcontext()


def _in_a_placed_part() -> AbstractContextManager:
    """Suspends the caller's net, and tells it that the map decides where the result lies."""
    if is_active():
        _get_current_function_mode().has_used_the_map = True
    return without_alignment()


def has_net(model: nn.Module) -> bool:
    return isinstance(vars(model).get("_old_forward"), _AlignedModel)


def spread_of(model: nn.Module) -> Spread | None:
    return model.__dict__.get(SPREAD)


def refit(model: nn.Module) -> None:
    """What a forward does first, for a model that was given hooks or weights since its last one."""
    if has_net(model):
        model._old_forward.refit()


def covering(model: nn.Module) -> AbstractContextManager:
    """The net, if `model` has one, for code that computes with its parts outside any forward."""
    if not has_net(model) or is_active():
        return nullcontext()
    return AlignOperands(_if_offloaded(model))


def _if_offloaded(module: nn.Module) -> nn.Module | None:
    return module if any(map(offloads, module.modules())) else None


def install_at_next_call(model: nn.Module) -> None:
    """For a model that is being given hooks, from its root down."""
    if not has_net(model):
        model._old_forward = _AlignedModel(model, "_old_forward", needed=False)
        for submodel in models_in(model):
            vars(submodel)[SPREAD] = Spread()


def install(model: nn.Module, cut_blocks: Collection[nn.Module] = ()) -> None:
    """Fits the net to the hooks that `model` has now, in place of any earlier one."""
    uninstall(model)
    if os.environ.get(OFF_SWITCH, "1").strip().lower() in ("0", "false", "no", "off"):
        return
    _wrap(model, cut_blocks, seen=set())
    model._hf_hook._has_safety_net = True
    for submodel in models_in(model):
        is_on_one_device = _if_offloaded(submodel) is None and len(compute_devices(submodel)) == 1
        vars(submodel)[SPREAD] = Spread(is_on_one_device)


def _is_whole(module: nn.Module) -> bool:
    """Whether a hook moves the inputs of `module` to the one device where all of it computes."""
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
        if not offloads(part) and any(tensor.device != device for tensor in own_tensors(part)):
            return False
    return True


def _wrap(module: nn.Module, cut_blocks: Collection[nn.Module], seen: set[nn.Module]) -> None:
    if module in seen:
        return
    is_root, is_hooked = not seen, "_hf_hook" in vars(module)
    seen.add(module)
    has_parts = module._modules or module._parameters or module._buffers or hasattr(module, "_mixes_devices")
    if is_root or (has_parts and not _is_whole(module)):
        # Under the hook, so that it outlasts a change of hook.
        name = "_old_forward" if is_hooked else "forward"
        scope = _AlignedModel if is_root else _Aligned
        setattr(module, name, scope(module, name, needed=module in cut_blocks))
        for child in module.children():
            _wrap(child, cut_blocks, seen)
    if is_hooked and not is_root:
        module.forward = _Suspended(module.forward)


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(SPREAD, None)
        for name, method in list(vars(module).items()):
            if isinstance(method, _Scope):
                while isinstance(method, _Scope):
                    method = method.__wrapped__
                if not isinstance(method, _ClassMethod):
                    setattr(module, name, method)
                elif method.name == name:
                    delattr(module, name)
                else:  # a later hook has taken it for `_old_forward`
                    setattr(module, name, method.__wrapped__)
