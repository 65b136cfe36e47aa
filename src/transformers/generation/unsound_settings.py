"""Takes from a call of `generate()` the settings for speed or memory under which its model gives a wrong result."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..utils import logging
from .configuration_utils import ALL_STATIC_CACHE_IMPLEMENTATIONS, GenerationConfig
from .decoding.capabilities.chunks import cached_tokens, obstacle_to_chunks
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

    if has_quirk(model, Quirk.IMAGE_ONLY_IN_CACHE) and _may_hold_an_image(model, inputs) and _has_whole_text(inputs):
        raise ValueError(
            f"{name} cannot tell which `input_ids` are new, since its cache may hold an image too. "
            "Pass only the new ids with the `attention_mask` of the whole text, or leave `cache` out."
        )

    if config.prefill_chunk_size and (reason := obstacle_to_chunks(model, inputs, config.prefill_chunk_size)):
        logger.warning_once(f"`prefill_chunk_size` is ignored, and {name} reads the prompt whole: {reason}.")
        config.prefill_chunk_size = None


def _may_hold_an_image(model: "PreTrainedModel", inputs: Mapping[str, Any]) -> bool:
    """Whether the call's cache is at least as long as an image's patches and its class token."""
    vision = model.config.vision_config
    patches = (vision.image_size // vision.patch_size) ** 2
    return cached_tokens(inputs) >= patches + 1


def _has_whole_text(inputs: Mapping[str, Any]) -> bool:
    """Whether the prompt counts as the whole text, of which `generate()` skips as many tokens as are cached."""
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    return ids is None or mask is None or mask.shape[-1] == ids.shape[-1]
