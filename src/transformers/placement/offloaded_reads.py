"""Weights that a module reads from an offloaded child directly, and so without the hook that would load them."""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn

from .hooks import device_hook, hook_device, offloads


def _offloaded_weights(module: nn.Module) -> Iterator[tuple[Any, str, Tensor]]:
    """The hook, the name under it and the `meta` stand-in of each offloaded weight below `module`."""
    for part in module.modules():
        if part is not module and offloads(part):
            hook = device_hook(part)
            for named in (part.named_parameters, part.named_buffers):
                yield from ((hook, name, w) for name, w in named(recurse=hook.place_submodules) if w.is_meta)


def load(module: nn.Module, stand_in: Tensor) -> Tensor:
    """The values of `stand_in`, if it is an offloaded weight below `module`."""
    for hook, name, weight in _offloaded_weights(module):
        if weight is stand_in:
            return nn.Parameter(hook.weights_map[name].to(hook_device(hook), weight.dtype), requires_grad=False)
    return stand_in


def may_read_offloaded(module: nn.Module) -> bool:
    """
    Whether code that `module.forward` can reach names an offloaded weight below it.

    To watch every call of every offloaded module would slow down the many that only ever call their children.
    """
    weights = {name.rpartition(".")[2] for _, name, _ in _offloaded_weights(module)}
    if not weights:
        return False
    classes = frozenset(type(part) for part in module.modules())
    return not _names_reached(module.__class__, classes).isdisjoint(weights | {"parameters"})


@functools.lru_cache(maxsize=256)
def _names_reached(module_class: Any, classes: frozenset[type]) -> frozenset[str]:
    """The names in `forward`, and in the functions and the methods of `classes` that those names stand for."""
    names, pending, seen = {"forward", "__init__"}, [module_class.forward], set()
    while pending:
        function = pending.pop()
        function = inspect.unwrap(getattr(function, "fget", function))
        if inspect.isfunction(function) and function not in seen:
            seen.add(function)
            for name in set(_names_in(function.__code__)) - names:
                names.add(name)
                methods = (getattr(cls, name, None) for cls in classes if not hasattr(nn.Module, name))
                found = [function.__globals__.get(name), *methods]
                pending += [item for item in found if inspect.isfunction(item) or isinstance(item, property)]
    return frozenset(names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
