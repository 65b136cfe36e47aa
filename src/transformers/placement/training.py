"""A trainer's own loss code and its callbacks meet tensors from every device of its models, so they get the net."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from ..trainer_callback import CallbackHandler
from . import safety_net
from .hooks import compute_devices
from .inputs import MARK
from .operands import AlignOperands


def covered(trainer: Any, step: Callable[..., Any]) -> Callable[..., Any]:
    """`step` itself, unless the model is dispatched, or another that the trainer holds, such as a reference."""
    model = _first_with_a_net([trainer.model, *_modules_held_by(trainer)])
    if model is None:
        return step

    def run(*args: Any, **kwargs: Any) -> Any:
        with safety_net.covering(model):
            result = step(*args, **kwargs)
        return _on(trainer.args.device, result)

    return run


class CoveredCallbackHandler(CallbackHandler):
    """Runs an event under the safety net, if the user has a callback for it and the models are on several devices."""

    def call_event(self, event: str, *args: Any, **kwargs: Any) -> Any:
        with self._net_for(event):
            return super().call_event(event, *args, **kwargs)

    def _net_for(self, event: str) -> AbstractContextManager:
        custom = [callback for callback in self.callbacks if not _is_built_in(getattr(callback, event))]
        if not custom or not isinstance(self.model, nn.Module):
            return nullcontext()
        models = [self.model, *(module for callback in custom for module in _modules_held_by(callback))]
        if (model := _first_with_a_net(models)) is not None:
            return safety_net.covering(model)
        return AlignOperands() if _are_mapped_apart(models) else nullcontext()


def _is_built_in(method: Callable[..., Any]) -> bool:
    return getattr(method, "__module__", "").startswith("transformers.")


def _modules_held_by(holder: object) -> Iterator[nn.Module]:
    """Those of a trainer or a callback. A callback may reach a reference model through the trainer."""
    for value in getattr(holder, "__dict__", {}).values():
        if type(value) is list:
            items = value
        elif "callback_handler" in getattr(value, "__dict__", ()):
            items = list(vars(value).values())
        else:
            items = [value]
        yield from (item for item in items if isinstance(item, nn.Module))


def _first_with_a_net(models: list[nn.Module]) -> nn.Module | None:
    modules = (module for model in models for module in model.modules())
    return next(filter(safety_net.has_net, modules), None)


def _are_mapped_apart(models: list[nn.Module]) -> bool:
    """As a student and its teacher, each whole on a GPU of its own."""
    if len(models) < 2 or not any(MARK in vars(module) for model in models for module in model.modules()):
        return False
    return len({device for model in models for device in compute_devices(model)}) > 1


def _on(device: Any, result: Any) -> Any:
    """The loop adds up losses, and gives logits and labels to the user's code together."""
    from accelerate.utils import send_to_device

    if isinstance(result, Tensor):
        return result.to(device)
    loss, logits, labels = result
    if isinstance(labels, Tensor):
        logits = send_to_device(logits, labels.device)
    return loss, logits, labels
