"""What stands in for a module's `forward`, to run it under the safety net or outside it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, cast

import torch
from torch import nn
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from .offload.copies import saving_origins
from .offload.fetching import FetchOperands
from .operands import AlignOperands


class Scope:
    """Stands in for a method of a module. It is an object, so that it is copied and pickled with the module."""

    # `remove_hook_from_module` deletes the attributes that have this mark.
    _accelerate_added_attribute = True
    __wrapped__: Callable[..., Any]

    def __init__(self, method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method, updated=())  # type: ignore[arg-type]


class Suspended(Scope):
    """For a part that is whole on one device."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        with _in_a_placed_part():
            return self.__wrapped__(*args, **kwargs)


class ClassMethod:
    """Finds the method at each call, so that a later patch of the class is not missed."""

    __wrapped__: Callable[..., Any]

    def __init__(self, module: nn.Module, name: str) -> None:
        functools.update_wrapper(self, getattr(module, name), updated=())  # type: ignore[arg-type]
        self.module = module
        self.name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.module), self.name)(self.module, *args, **kwargs)


class Aligned(Scope):
    """For a part that may meet tensors of several devices. With `fetches`, some of its weights are offloaded."""

    def __init__(self, module: nn.Module, name: str, is_cut: bool = False, fetches: bool = False) -> None:
        super().__init__(vars(module).get(name) or ClassMethod(module, name))
        self.module = module
        self.fetches = fetches
        self.needed = is_cut or fetches

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return self._run(*args, **kwargs)
        # Compiled code is left as it is, unless it is known to mix devices.
        return (torch.compiler.disable(self._run) if self.needed else self.__wrapped__)(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        with _in_a_placed_part():
            cover_checkpoint(self.module)
            with saving_origins() if self.fetches else nullcontext(), new_net(self.fetches) as net:
                result = self._call(net, args, kwargs)
        self.needed |= net.was_needed
        return result

    def _call(self, net: AlignOperands, args: tuple, kwargs: dict[str, Any]) -> Any:
        return self.__wrapped__(*args, **kwargs)


class _AlignedCheckpoint(Scope):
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


def new_net(fetches: bool) -> AlignOperands:
    return FetchOperands() if fetches else AlignOperands()


class _Checkpointed(Protocol):
    """What upstream's `gradient_checkpointing_enable` adds to a module."""

    _gradient_checkpointing_func: Callable[..., Any]


def cover_checkpoint(module: nn.Module) -> None:
    checkpoint = vars(module).get("_gradient_checkpointing_func")
    if checkpoint is not None and not isinstance(checkpoint, _AlignedCheckpoint):
        cast(_Checkpointed, module)._gradient_checkpointing_func = _AlignedCheckpoint(checkpoint)


def unscoped(method: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(method, Scope):
        method = method.__wrapped__
    return method


def innermost(method: Callable[..., Any]) -> Callable[..., Any]:
    """The function that a call of `method` runs."""
    method = unscoped(method)
    return getattr(type(method.module), method.name) if isinstance(method, ClassMethod) else method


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
