"""Lets one call change a part of a model while other threads use that model."""

import copy
import functools
from types import MethodType
from typing import TYPE_CHECKING, Any

from torch import nn

from .scopes import ClassMethod, Scope


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


# What accelerate, the safety net and users put on a module in place of its class's `forward`.
FORWARDS = ("forward", "_old_forward")


def private_view(model: nn.Module, part: nn.Module) -> tuple[Any, Any]:
    """
    Copies of `model` and of its `part` that share their weights and hooks. What is set on the part's copy shows only
    through the model's copy. A function in place of a `forward` is tied to the original, and the copy does without.

    Tensor and pipeline parallelism need such functions, so they get the originals. Their collectives rule out threads.
    """
    path = _path(model, part)
    forwards = [vars(module).get(name) for _, module in path for name in FORWARDS]
    if any(".distributed." in getattr(forward, "__globals__", {}).get("__name__", "") for forward in forwards):
        return model, part
    views = [_shallow_copy(module) for _, module in path]
    for parent, (name, _), child in zip(views, path[1:], views[1:]):
        parent._modules[name] = child
    return views[0], views[-1]


def has_exact_view(model: nn.Module, part: nn.Module) -> bool:
    """Whether a `private_view` keeps every custom `forward` on the path to `part`."""
    forwards = [(module, vars(module).get(name)) for _, module in _path(model, part) for name in FORWARDS]
    return all(forward is None or rebound(forward, module, module) for module, forward in forwards)


def _path(model: nn.Module, part: nn.Module) -> list[tuple[str, nn.Module]]:
    names = (
        next(name for name, module in model.named_modules() if module is part).split(".") if part is not model else []
    )
    return [("", model), *((name, model.get_submodule(".".join(names[: i + 1]))) for i, name in enumerate(names))]


def _shallow_copy(module: nn.Module) -> Any:
    view = copy.copy(module)
    vars(view).update(_modules=dict(module._modules), _buffers=dict(module._buffers))
    for name in vars(module).keys() & FORWARDS:
        vars(view)[name] = rebound(vars(module)[name], module, view) or MethodType(type(module).forward, view)
    return view


def rebound(forward: Any, module: nn.Module, view: nn.Module) -> Any:
    """The same forward for `view`, or None if it is tied to `module`."""
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return MethodType(forward.__func__, view)
    if isinstance(forward, ClassMethod):
        return MethodType(type(module).forward, view)
    if isinstance(forward, functools.partial) and forward.args[:1] == (module,):
        of_view = functools.partial(forward.func, view, *forward.args[1:], **forward.keywords)
        return functools.update_wrapper(of_view, forward)
    if isinstance(forward, Scope) and (inner := rebound(forward.__wrapped__, module, view)):
        scope = object.__new__(type(forward))
        vars(scope).update({name: view if value is module else value for name, value in vars(forward).items()})
        scope.__wrapped__ = inner
        return scope
    return None


def view_with_first_layers(model: "PreTrainedModel", count: int) -> Any:
    """A view that runs only `count` layers of the decoder. Other threads may use all of them meanwhile."""
    decoder = model.get_decoder()
    model_view, decoder_view = private_view(model, decoder)
    if decoder_view is decoder:
        return _exiting_early(model, decoder, count)
    decoder_view.config = copy.copy(decoder.config)
    decoder_view.config.num_hidden_layers = count
    return model_view


def _exiting_early(model: "PreTrainedModel", decoder: Any, count: int) -> Any:
    """For a model that is spread over ranks, and so has no true view. Its config changes for each pass."""
    view = copy.copy(model)

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        depth = decoder.config.num_hidden_layers
        decoder.config.num_hidden_layers = count
        try:
            return model.forward(*args, **kwargs)
        finally:
            decoder.config.num_hidden_layers = depth

    vars(view)["forward"] = forward
    return view


def unwrapped(model: nn.Module) -> Any:
    """The model inside a PEFT or compiled wrapper, which passes `_prefill` on to it anyway."""
    return next((module for module in model.modules() if hasattr(type(module), "_prefill")), model)
