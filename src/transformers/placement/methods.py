"""
The device rule for the public methods of a placed model other than `forward`: `encode`, a `generate` of its own.

Such a method calls the model's parts and computes with their results, so it runs under the safety net. Its inputs are
not moved beforehand: the net changes only an operation that would fail, and a sample draws where the caller expects.
"""

import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor, nn

from ..utils import ModelOutput
from . import safety_net
from .hooks import execution_device
from .nested_tensors import devices_in, moved, with_items
from .operands import AlignOperands


# What `generate()` returns on the loop device. Attentions, hidden states and the cache stay with the model.
LOOP_RESULTS = ("sequences", "sequences_scores", "scores", "logits", "beam_indices")


class _ThreadState(threading.local):
    # The loop passes a method's result on to the model, so to return it to the inputs would be a wasted copy.
    is_in_generation_loop = False


_thread = _ThreadState()


@contextmanager
def generation_loop() -> Iterator[None]:
    was_in_loop = _thread.is_in_generation_loop
    _thread.is_in_generation_loop = True
    try:
        yield
    finally:
        _thread.is_in_generation_loop = was_in_loop


def call_from_any_device(method: Callable[..., Any], model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Calls a method of a placed model, and returns its result on the device of the first input."""
    spread = safety_net.spread_of(model)
    if torch.compiler.is_compiling():
        # Compiled code is left as it is, unless it is known to mix devices.
        if spread is not None and method.__name__ in spread.methods_that_needed_the_net:
            return torch.compiler.disable(call_from_any_device)(method, model, args, kwargs)
        return method(model, *args, **kwargs)

    weight = next(model.parameters(), None)
    if weight is None or safety_net.is_active():
        return method(model, *args, **kwargs)
    sources = input_devices(args, kwargs)
    is_on_one_device = spread is None or spread.is_on_one_device
    if is_on_one_device and all(source == weight.device for source in sources):
        return method(model, *args, **kwargs)

    safety_net.refit(model)
    if model.training:
        model.apply(safety_net.cover_checkpoint)

    net = AlignOperands(model)

    def run(step: Callable[[], Any]) -> Any:
        with net:
            result = step()
        if spread is not None and net.was_needed:
            spread.methods_that_needed_the_net.add(method.__name__)
        # On one device, the method may have fetched its inputs by itself, as it does for a model with no map.
        stays = spread is None and (weight.device in sources or not net.was_needed)
        if stays or not sources or _thread.is_in_generation_loop:
            return result
        return _returned(result, sources[0], computes_on_cpu=execution_device(model).type == "cpu")

    result = run(partial(method, model, *args, **kwargs))
    return _each_step(run, result) if isinstance(result, GeneratorType) else result


def input_devices(args: tuple, kwargs: dict[str, Any]) -> list[torch.device]:
    """The main input comes first. Among keywords, that is `input_ids`."""
    return devices_in([*args, kwargs.get("input_ids"), *kwargs.values()])


def with_loop_results_on(device: torch.device, output: Any) -> Any:
    """Changes an output of `generate()` in place."""
    for name in LOOP_RESULTS:
        if output.get(name) is not None:
            output[name] = moved(output[name], device)
    return output


def _returned(result: Any, device: torch.device, computes_on_cpu: bool) -> Any:
    """A weight stays where it is, and so does a tensor that the method has brought from a GPU to the CPU."""
    if all(source == device for source in devices_in([result])):
        return result
    if isinstance(result, Mapping) and "sequences" in result:
        return with_loop_results_on(device, result)

    send = partial(_returned, device=device, computes_on_cpu=computes_on_cpu)
    if isinstance(result, Tensor):
        stays = isinstance(result, nn.Parameter) or result.is_meta or (result.is_cpu and not computes_on_cpu)
        return result if stays else result.to(device)
    if isinstance(result, ModelOutput):
        # In place: a new one would order its fields anew, and so answer `output[1]` with another.
        for name, value in list(result.items()):
            result[name] = send(value)
        return result
    return with_items(result, send)


def _each_step(run: Callable[[Callable[[], Any]], Any], generator: Generator) -> Generator:
    """A method that yields computes between its yields. The caller's code in between does not run under the net."""
    step = partial(generator.send, None)
    while True:
        try:
            item = run(step)
        except StopIteration as stop:
            return stop.value
        try:
            step = partial(generator.send, (yield item))
        except GeneratorExit:
            run(generator.close)
            raise
        except BaseException as error:
            step = partial(generator.throw, error)
