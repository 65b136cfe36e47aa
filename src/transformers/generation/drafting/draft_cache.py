"""The draft's cache: a new one, a static one for a compiled draft, or the user's `assistant_cache`."""

import copy
import dataclasses
from typing import Any

import torch

from ...cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache
from ...utils import logging
from ..cache_placement import move_cache_to_layers
from ..configuration_utils import CompileConfig
from .stepper import Stepper, self_attention_layers, stop_recording


logger = logging.get_logger(__name__)


def empty_cache(draft: Any, kwargs: dict[str, Any]) -> Cache:
    cache = DynamicCache(config=draft.config)
    return (
        cache
        if kwargs.get("encoder_outputs") is None
        else EncoderDecoderCache(cache, DynamicCache(config=draft.config))
    )


def use_static_cache(stepper: Stepper, max_length: int, in_thread: bool) -> None:
    """Follows the draft's own generation config, if that asks for a static cache or for compilation."""
    model, config = stepper.model, copy.copy(stepper.model.generation_config)
    if config.cache_implementation != "static" and config.compile_config is None:
        return
    length = max(max_length + stepper.offset, config.max_cache_len or 0)
    cache = model._prepare_static_cache("static", stepper.ids.shape[0], length, None, stepper.kwargs)
    if not cache.is_croppable or isinstance(cache, EncoderDecoderCache) != isinstance(
        stepper.cache, EncoderDecoderCache
    ):
        logger.warning_once("The assistant model runs uncompiled: it cannot draft with a static cache of this length.")
        return
    stepper.kwargs["cache"] = cache
    if model._valid_auto_compile_criteria(stepper.kwargs, config):
        compile_config = config.compile_config or CompileConfig()
        if in_thread and compile_config.mode == "reduce-overhead":  # CUDA graphs are kept for the main thread only
            compile_config = dataclasses.replace(compile_config, mode="default")
        stepper.call = model.get_compiled_call(compile_config)


def resume(stepper: Stepper, cache: Cache) -> None:
    """Starts from what `cache` holds of the prompt. An edited conversation costs the draft its later part, no more."""
    held, ids = int(cache.get_seq_length()), stepper.ids
    held_ids = getattr(cache, "_draft_ids", ids)  # a cache that the user filled is trusted
    shared = min(held, ids.shape[1] - 1, held_ids.shape[1])
    if held_ids.shape[0] != ids.shape[0] or stepper.offset or stepper.has_side_inputs:
        shared = 0
    elif shared:
        shared = int((held_ids[:, :shared].to(ids.device) == ids[:, :shared]).all(0).cumprod(0).sum())
    if shared < held:
        can_crop = shared and all(type(layer) is DynamicLayer for layer in self_attention_layers(cache))
        cache.crop(shared - held) if can_crop else cache.reset()
    move_cache_to_layers(stepper.model, cache)
    cache._draft_ids, stepper.kwargs["cache"] = ids[:, :shared], cache


def release(stepper: Stepper, input_ids: torch.Tensor) -> None:
    """Leaves only tokens of the text in the user's cache, so that the next turn can go on from it."""
    if stepper.is_prefilled:
        cache, length = stepper.cache, min(stepper.seen, input_ids.shape[1] - 1)
        stepper.rewind(length)
        layers = self_attention_layers(cache)
        # After an error in the middle of a forward, the layers disagree.
        if len({int(layer.get_seq_length()) for layer in layers if hasattr(layer, "get_seq_length")}) > 1:
            cache.reset()
        cache._draft_ids = stepper.ids[:, :length]
        stop_recording(layers)
