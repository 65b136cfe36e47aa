"""Calls a generating model's other public methods as a user would, with the arguments that `generate()` gives them."""

import copy
import inspect
from contextlib import ExitStack
from dataclasses import dataclass
from functools import wraps
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from transformers import GenerationMixin, PreTrainedModel


PLAIN_ARGUMENTS = (Tensor, int, float, str, type(None), torch.dtype)


@dataclass
class Call:
    path: str
    method: str
    args: tuple
    kwargs: dict[str, Any]


_recorded: WeakKeyDictionary[PreTrainedModel, list[Call]] = WeakKeyDictionary()


def methods(model: PreTrainedModel, inputs: dict[str, Any], cpu_copy: PreTrainedModel) -> list[Any]:
    """A check of the sweep. The calls are recorded once, on a copy of the model that is on the CPU."""
    device = next(value.device for value in inputs.values() if isinstance(value, Tensor))
    if cpu_copy not in _recorded:
        _recorded[cpu_copy] = _calls_in_generate(cpu_copy, tree_map_only(Tensor, Tensor.cpu, inputs))
    results = {}
    for call in _recorded[cpu_copy]:
        args, kwargs = tree_map_only(Tensor, lambda each: each.to(device, copy=True), (call.args, call.kwargs))
        torch.manual_seed(0)
        with torch.no_grad():
            result = getattr(model.get_submodule(call.path), call.method)(*args, **kwargs)
        results[f"{call.path}.{call.method}"] = tensors_of(result)
    return [_transition_scores(model, device), results]


def tensors_of(result: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _transition_scores(model: PreTrainedModel, device: torch.device) -> Tensor | None:
    """The tokens are with the caller, and the scores with the model."""
    if not isinstance(model, GenerationMixin):
        return None
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
    if vocabulary is None:
        return None
    scores = (torch.arange(vocabulary, device=model.device)[None].float(),)
    return model.compute_transition_scores(torch.tensor([[1, 2]], device=device), scores).to(device)


def _calls_in_generate(model: PreTrainedModel, inputs: dict[str, Any]) -> list[Call]:
    """The first call of each method, if its arguments are tensors and numbers."""
    calls: dict[tuple[str, str], Call] = {}

    def spy(path: str, name: str, method: Any) -> Any:
        @wraps(method)
        def recording(*args: Any, **kwargs: Any) -> Any:
            leaves = tree_leaves((args, kwargs))
            is_plain = all(isinstance(leaf, PLAIN_ARGUMENTS) for leaf in leaves)
            if is_plain and tensors_of(leaves) and (path, name) not in calls:
                calls[path, name] = Call(path, name, *tree_map_only(Tensor, Tensor.clone, (args, kwargs)))
            return method(*args, **kwargs)

        return recording

    with ExitStack() as patches:
        for path, module in model.named_modules():
            for name in _own_public_methods(module):
                patches.enter_context(mock.patch.object(module, name, spy(path, name, getattr(module, name))))
        patches.enter_context(mock.patch.object(model, "generation_config", copy.deepcopy(model.generation_config)))
        model.generate(**inputs, max_new_tokens=1, do_sample=False)
    return list(calls.values())


def _own_public_methods(module: torch.nn.Module) -> list[str]:
    if not isinstance(module, PreTrainedModel):
        return []
    names = set(dir(type(module))) - set(dir(PreTrainedModel)) - set(dir(GenerationMixin))
    public = (name for name in sorted(names) if not name.startswith("_"))
    return [name for name in public if inspect.isfunction(inspect.getattr_static(module, name))]
