"""
Lets PEFT's learned prompts run on a placed model: prompt tuning, prefix tuning and their kin.

Their weights lie in PEFT's wrapper, outside the model and its map. The wrapper also embeds the ids by itself, and
builds a cache, before the model can move anything.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from .cache_placement import move_cache_to_layers
from .hooks import execution_device
from .inputs import has_a_map
from .methods import call_from_any_device, input_devices, returned_to
from .nested_tensors import moved


# These give the model a cache, and leave the ids to it.
PREFIX_METHODS = ("PREFIX_TUNING", "CARTRIDGE")


def cover(peft_model: ModuleType) -> None:
    """Wraps what the module `peft.peft_model` does with a learned prompt."""
    names = vars(peft_model)
    wrapper_class = names["PeftModel"]
    wrapper_class.get_prompt = _beside_the_embeddings(wrapper_class.get_prompt)
    names["map_cache_to_layer_device_map"] = _by_any_map(names["map_cache_to_layer_device_map"])

    for task_class in wrapper_class.__subclasses__():
        if task_class.__module__ == peft_model.__name__:
            task_class.forward = _from_any_device(task_class.forward)
            if hasattr(task_class, "_prefix_tuning_forward"):
                task_class._prefix_tuning_forward = _as_a_method_of_the_model(task_class._prefix_tuning_forward)
    seq2seq = names["PeftModelForSeq2SeqLM"]
    seq2seq.generate = _from_any_device(seq2seq.generate)


def _beside_the_embeddings(get_prompt: Callable[..., Any]) -> Callable[..., Any]:
    """Sends `task_ids` to the prompt's encoder, and the prompt to the model's embeddings."""

    @functools.wraps(get_prompt)
    def call(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if not has_a_map(wrapper.base_model):
            return get_prompt(wrapper, *args, **kwargs)
        encoder = wrapper.prompt_encoder[wrapper.active_adapter]
        encoder_device = encoder.embedding.weight.device
        prompt = get_prompt(wrapper, *moved(args, encoder_device), **moved(kwargs, encoder_device))
        if isinstance(prompt, Tensor):  # a prefix is a cache, which `_by_any_map` places
            return prompt.to(execution_device(wrapper.word_embeddings))
        return prompt

    return call


def _as_a_method_of_the_model(method: Callable[..., Any]) -> Callable[..., Any]:
    """
    Runs `method` under the model's safety net, with inputs from any device.

    Where a classifier takes no cache, PEFT runs its backbone, its head and the loss in place of its `forward`.
    """

    @functools.wraps(method)
    def call(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if not has_a_map(wrapper.base_model):
            return method(wrapper, *args, **kwargs)

        def prefix_tuning_forward(_model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return method(wrapper, *args, **kwargs)

        return call_from_any_device(prefix_tuning_forward, wrapper.base_model, args, kwargs)

    return call


def _by_any_map(move_cache: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """PEFT's own reads only a map with an entry for each layer, and only a config without a `text_config`."""

    @functools.wraps(move_cache)
    def call(model: Any, cache: Any) -> None:
        move = move_cache_to_layers if has_a_map(model) else move_cache
        move(model, cache)

    return call


def _from_any_device(method: Callable[..., Any]) -> Callable[..., Any]:
    """The inputs go to the embeddings, and the result returns to the first input's device."""

    @functools.wraps(method)
    def call(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        adapter = wrapper.active_peft_config
        embeds_the_ids = adapter.is_prompt_learning and adapter.peft_type not in PREFIX_METHODS
        if not embeds_the_ids or not has_a_map(wrapper.base_model):
            return method(wrapper, *args, **kwargs)
        device = execution_device(wrapper.word_embeddings)
        sources = input_devices(args, kwargs)
        result = method(wrapper, *moved(args, device), **moved(kwargs, device))
        return returned_to(result, sources[0], computes_on_cpu=device.type == "cpu")

    return call
