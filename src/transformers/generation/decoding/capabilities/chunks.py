"""Whether a prompt that is read in chunks gives what it would give whole. A plan chunks no other prompt unasked."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ....cache_utils import QuantizedCache
from ....placement.choices import Choices, choices_of
from ...originals import is_from_library
from .blocks import has_learned_prompt, obstacle_to_blocks
from .model_names import Quirk, has_quirk


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
# Upstream gives each chunk its own part of these.
CUT_INPUTS = frozenset(["input_ids", "attention_mask", "position_ids", *TOKEN_TYPES])


def planned_chunk(model: "PreTrainedModel", inputs: Mapping[str, Any]) -> int | None:
    """That of the model's plan, or None to read the prompt whole. The images in `inputs` are not yet encoded."""
    chunk = (choices_of(model) or Choices()).prefill_chunk_size
    return chunk if chunk and _call_takes_chunks(model, inputs, chunk) else None


def model_takes_chunks(model: "PreTrainedModel") -> bool:
    """It needs no weights."""
    if has_quirk(model, Quirk.NO_BLOCK_STEPS) or not model._supports_default_dynamic_cache():
        return False
    if has_quirk(model, Quirk.ROUTES_ACROSS_TOKENS) and model.config.is_moe:
        return False
    # Remote code often keeps only the last token once its cache holds any.
    if not is_from_library(model.prepare_inputs_for_generation):
        return False
    config = model.config.get_text_config(decoder=True)
    attends_both_ways = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    return getattr(config, "is_causal", None) is not False and not attends_both_ways


def _call_takes_chunks(model: "PreTrainedModel", inputs: Mapping[str, Any], chunk: int) -> bool:
    if not model_takes_chunks(model) or has_learned_prompt(model):
        return False
    if obstacle_to_blocks(model):  # its layers look at all tokens of a pass
        return False
    if isinstance(inputs.get("cache"), QuantizedCache):  # later chunks would read rounded keys
        return False
    if inputs.get("is_causal") is False:
        return False
    given = {name for name, value in inputs.items() if isinstance(value, (Tensor, list, tuple))}
    if given - CUT_INPUTS - _encoded_beforehand(model):
        return False
    return not _cuts_a_block(model, inputs, chunk)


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
        chunk_starts = marks if inputs.get("cache") is not None else marks[..., chunk::chunk]
        if chunk_starts.any():
            return True
    return False
