"""
The device rule for the public methods of a placed model other than `forward`: `encode`, a `generate` of its own.

Such a method calls the model's parts and computes with their results, so it runs under the safety net. Its inputs are
not moved beforehand: the net changes only an operation that would fail, and a sample draws where the caller expects.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..utils import ModelOutput
from . import safety_net, scopes
from .hooks import execution_device
from .method_wrappers import LOOP_STEPS
from .nested_tensors import devices_in, moved, with_items
from .resumable import finished


# What `generate()` returns on the loop device. Attentions, hidden states and the cache stay with the model.
LOOP_RESULTS = ("sequences", "sequences_scores", "scores", "logits", "beam_indices")
GENERATION_LOOP = ("transformers.generation.utils", "generate")


def call_from_any_device(method: Callable[..., Any], model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Calls a method of a placed model, and returns its result on the device of the first input."""
    spread = safety_net.spread_of(model)
    if torch.compiler.is_compiling():
        # Compiled code is left as it is, unless it is known to mix devices.
        if spread is not None and method.__name__ in spread.methods_that_needed_the_net:
            return torch.compiler.disable(call_from_any_device)(method, model, args, kwargs)
        return method(model, *args, **kwargs)

    weight = next(model.parameters(), None)
    if weight is None or scopes.is_active():
        return method(model, *args, **kwargs)
    sources = input_devices(args, kwargs)
    is_on_one_device = spread is None or spread.is_on_one_device
    if is_on_one_device and all(source == weight.device for source in sources):
        return method(model, *args, **kwargs)

    safety_net.refit(model)
    if model.training:
        model.apply(scopes.cover_checkpoint)

    net = scopes.new_net(fetches=spread is not None and spread.has_offloaded_weights)

    def finish(result: Any) -> Any:
        if spread is not None and net.was_needed:
            spread.methods_that_needed_the_net.add(method.__name__)
        # A method that needed no help has chosen the place of its result, as it does for a model with no map.
        if spread is None:
            stays = weight.device in sources or not net.was_needed
        else:
            stays = not (net.was_needed or net.has_used_the_map)
        if stays or not sources or method.__name__ in LOOP_STEPS:
            return result
        return returned_to(result, sources[0], computes_on_cpu=execution_device(model).type == "cpu")

    with net:
        result = method(model, *args, **kwargs)
    return finished(result, net, finish)


def input_devices(args: tuple, kwargs: dict[str, Any]) -> list[torch.device]:
    """The main input comes first. Among keywords, that is `input_ids`."""
    return devices_in([*args, kwargs.get("input_ids"), *kwargs.values()])


def with_loop_results_on(device: torch.device, output: Any) -> Any:
    """Changes an output of `generate()` in place."""
    for name in LOOP_RESULTS:
        if output.get(name) is not None:
            output[name] = moved(output[name], device)
    return output


def returned_to(result: Any, device: torch.device, computes_on_cpu: bool) -> Any:
    """A weight stays where it is, and so does a tensor that the method has brought from a GPU to the CPU."""
    if isinstance(result, Mapping) and "sequences" in result:
        is_there = all(source == device for source in devices_in([result]))
        return result if is_there else with_loop_results_on(device, result)

    send = partial(returned_to, device=device, computes_on_cpu=computes_on_cpu)
    if isinstance(result, Tensor):
        stays = isinstance(result, nn.Parameter) or result.is_meta
        stays |= result.is_cpu and (result.ndim == 0 or not computes_on_cpu)
        return result if stays else result.to(device)
    if isinstance(result, ModelOutput):
        # In place: a new one would order its fields anew, and so answer `output[1]` with another.
        for name, value in list(result.items()):
            result[name] = send(value)
        return result
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        return _with_fields(result, send)
    if isinstance(result, (dict, UserDict, list, tuple)):
        items = list(result.values() if isinstance(result, Mapping) else result)
        sent = {id(item): send(item) for item in items}
        if any(sent[id(item)] is not item for item in items):
            return with_items(result, lambda item: sent[id(item)])
    return result


def _with_fields(record: Any, change: Callable[[Any], Any]) -> Any:
    """`record` itself if no field changes, or else a copy: the model may have kept it."""
    fields = {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}
    changed = {name: new for name, value in fields.items() if (new := change(value)) is not value}
    if changed:
        record = copy.copy(record)
    for name, value in changed.items():
        object.__setattr__(record, name, value)  # it may be frozen
    return record
