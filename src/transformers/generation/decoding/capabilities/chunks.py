"""Whether a prompt that is read in chunks gives what it would give whole."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ....cache_utils import QuantizedCache
from ....placement.choices import Choices, choices_of
from ...originals import is_from_library
from .blocks import has_activated_lora, has_learned_prompt, obstacle_to_blocks
from .model_names import Quirk, has_quirk
from .positions import first_rescaling


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
# Upstream gives each chunk its own part of these.
CUT_INPUTS = frozenset(["input_ids", "attention_mask", "position_ids", *TOKEN_TYPES])
# No chunk reads these. The second only sets the positions, which are made beforehand.
UNREAD_INPUTS = frozenset(["labels", "second_per_grid_ts"])


def planned_chunk(model: "PreTrainedModel", inputs: Mapping[str, Any]) -> int | None:
    """That of the model's plan, or None to read the prompt whole. The images in `inputs` are not yet encoded."""
    chunk = (choices_of(model) or Choices()).prefill_chunk_size
    if not chunk or obstacle_to_chunks(model, inputs, chunk):
        return None
    # Quantized layers may look at all tokens of a pass, and later chunks would read rounded keys.
    rounds_otherwise = obstacle_to_blocks(model) or isinstance(inputs.get("cache"), QuantizedCache)
    return None if rounds_otherwise else chunk


def obstacle_to_chunks(model: "PreTrainedModel", inputs: Mapping[str, Any], chunk: int) -> str | None:
    """Why chunks would fail, or change more than the rounding. None if they would not."""
    if reason := obstacle_in_model(model):
        return reason
    if has_learned_prompt(model):
        return "PEFT would put its learned prompt before each chunk"
    if has_activated_lora(model):
        return "activated LoRA adapts only the last tokens of each pass"
    if inputs.get("is_causal") is False:
        return "the call has `is_causal=False`"
    given = {name for name, value in inputs.items() if isinstance(value, (Tensor, list, tuple))}
    if uncut := given - CUT_INPUTS - UNREAD_INPUTS - _encoded_beforehand(model):
        return f"`{min(uncut)}` cannot be cut into chunks"
    if _cuts_a_block(model, inputs, chunk):
        return "a chunk would begin among tokens that attend to each other, such as an image's"
    if _rescales_positions(model, inputs):
        return "its RoPE scales all positions by the length of the whole prompt"
    return None


def obstacle_in_model(model: "PreTrainedModel") -> str | None:
    """The same, for any call. It needs no weights."""
    if model.config.is_encoder_decoder:
        return "its encoder reads the prompt"
    if has_quirk(model, Quirk.NO_BLOCK_STEPS) or not model._supports_default_dynamic_cache():
        return "it cannot continue a cache by several tokens"
    if has_quirk(model, Quirk.CODEBOOKS):
        return "it delays its codebooks over the whole prompt"
    if has_quirk(model, Quirk.ROUTES_ACROSS_TOKENS) and model.config.is_moe:
        return "its router mixes the scores of all tokens of a pass"
    if not is_from_library(model.prepare_inputs_for_generation):
        return "its own `prepare_inputs_for_generation` may keep only the last token of a chunk"
    config = model.config.get_text_config(decoder=True)
    attends_both_ways = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if attends_both_ways or getattr(config, "is_causal", None) is False:
        return "its tokens attend to later ones too"
    return None


def _rescales_positions(model: "PreTrainedModel", inputs: Mapping[str, Any]) -> bool:
    """If the length of the prompt is not known, it may."""
    limit = first_rescaling(model.config)
    if limit is None:
        return False
    if (mask := inputs.get("attention_mask")) is not None:  # it covers the cache too
        return mask.shape[-1] > limit
    ids = inputs.get("input_ids")
    return ids is None or cached_tokens(inputs) + ids.shape[-1] > limit


def cached_tokens(inputs: Mapping[str, Any]) -> int:
    """The length of the call's cache, or 0 if it has none."""
    cache = inputs.get("cache")
    return 0 if cache is None else int(cache.get_seq_length())


def _encoded_beforehand(model: "PreTrainedModel") -> set[str]:
    """The inputs that `generate()` turns into features before it reads the prompt, and then gives out by chunk."""
    if not model._supports_mm_encoder_outputs() or has_quirk(model, Quirk.READS_IMAGES_WHOLE):
        return set()
    kinds = [kind for kind in ("image", "video") if kind in model.input_modalities]
    encoders = filter(None, (getattr(model.base_model, f"get_{kind}_features", None) for kind in kinds))
    return {name for encoder in encoders for name in inspect.signature(encoder).parameters}


def _cuts_a_block(model: "PreTrainedModel", inputs: Mapping[str, Any], chunk: int) -> bool:
    """A model that makes its own masks may let marked tokens, such as an image's, attend to the later ones too."""
    if not hasattr(model, "create_masks_for_generate"):
        return False
    for name in TOKEN_TYPES:
        marks = inputs.get(name)
        if marks is None:
            continue
        # The chunks begin where a cache ends.
        chunk_starts = marks if cached_tokens(inputs) else marks[..., chunk::chunk]
        if chunk_starts.any():
            return True
    return False
