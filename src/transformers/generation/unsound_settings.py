"""Takes from a call of `generate()` the settings for speed or memory under which its model gives a wrong result."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..utils import logging
from .configuration_utils import ALL_STATIC_CACHE_IMPLEMENTATIONS, GenerationConfig
from .decoding.capabilities.chunks import obstacle_to_chunks
from .decoding.capabilities.model_names import Quirk, has_quirk


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel

logger = logging.get_logger(__name__)


def drop_unsound_settings(model: "PreTrainedModel", config: GenerationConfig, inputs: Mapping[str, Any]) -> None:
    """Changes `config`, which is the call's own copy, and warns. A caller's cache cannot be dropped, so it raises."""
    name = type(model).__name__
    cache = inputs.get("cache")

    if has_quirk(model, Quirk.NO_CACHE):
        if cache is not None:
            raise ValueError(f"{name} gives wrong logits with a cache. Leave `cache` out.")
        if config.use_cache:
            logger.warning_once(f"{name} generates with `use_cache=False`, since it gives wrong logits with a cache.")
        config.use_cache = False
        config.cache_implementation = None

    if has_quirk(model, Quirk.NO_STATIC_CACHE):
        if getattr(cache, "is_compileable", False):
            raise ValueError(f"{name} gives wrong logits with a static cache. Pass a dynamic one as `cache`, or none.")
        if config.cache_implementation in ALL_STATIC_CACHE_IMPLEMENTATIONS:
            logger.warning_once(f"`cache_implementation` is ignored: {name} gives wrong logits with a static cache.")
            config.cache_implementation = None

    if config.prefill_chunk_size and (reason := obstacle_to_chunks(model, inputs, config.prefill_chunk_size)):
        logger.warning_once(f"`prefill_chunk_size` is ignored, and {name} reads the prompt whole: {reason}.")
        config.prefill_chunk_size = None
