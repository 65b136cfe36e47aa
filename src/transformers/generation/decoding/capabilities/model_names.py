"""The exceptions that decoding makes for single models. No other module of this package names a model."""

from enum import Flag, auto
from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel


class Quirk(Flag):
    # A step with a cache lacks some of the earlier tokens' context.
    NO_CACHE = auto()
    # It attends to the unused places of a static cache, or takes them for tokens.
    NO_STATIC_CACHE = auto()
    # With a cache, it ignores its `decoder_attention_mask`.
    NO_DECODER_MASK = auto()
    # It returns no cache, or cannot continue its own by several tokens at once.
    NO_BLOCK_STEPS = auto()
    # It can take back only its latest pass, which is enough for a draft and not for a target.
    NO_STATE_HISTORY = auto()
    # It writes several codebooks at each step.
    CODEBOOKS = auto()
    # It needs `pixel_values` at every step, although its signature does not say so.
    NEEDS_AN_IMAGE = auto()
    # Its cache holds an image's tokens, for which `input_ids` has no placeholders.
    IMAGE_ONLY_IN_CACHE = auto()
    # It cannot place an image's features in a chunk of the prompt.
    READS_IMAGES_WHOLE = auto()
    # It has no positions, only distances between tokens.
    ALIBI = auto()
    # Each of its experts takes only `expert_capacity` tokens of a pass.
    EXPERT_CAPACITY = auto()
    # With `is_moe`, its router mixes the scores of all tokens of a pass.
    ROUTES_ACROSS_TOKENS = auto()
    # It drafts from the target's keys and hidden states.
    READS_THE_TARGETS_STATES = auto()


# By `config.model_type`
QUIRKS = {
    "bloom": Quirk.ALIBI,
    "blt": Quirk.NO_BLOCK_STEPS | Quirk.NO_CACHE,
    "cpmant": Quirk.NO_BLOCK_STEPS,
    "doge": Quirk.ROUTES_ACROSS_TOKENS,
    "fsmt": Quirk.NO_STATIC_CACHE | Quirk.NO_DECODER_MASK,
    "fuyu": Quirk.READS_IMAGES_WHOLE,
    "gemma4_assistant": Quirk.READS_THE_TARGETS_STATES,
    "gemma4_unified_assistant": Quirk.READS_THE_TARGETS_STATES,
    "git": Quirk.NO_STATIC_CACHE | Quirk.IMAGE_ONLY_IN_CACHE,
    "granite4_vision": Quirk.READS_IMAGES_WHOLE,
    "inkling_text": Quirk.NO_STATIC_CACHE,
    "kosmos-2": Quirk.NEEDS_AN_IMAGE,
    "kyutai_speech_to_text": Quirk.NO_BLOCK_STEPS,
    "led": Quirk.NO_STATIC_CACHE,
    "molmo3": Quirk.READS_IMAGES_WHOLE,
    "mpt": Quirk.ALIBI,
    "musicgen": Quirk.CODEBOOKS,
    "musicgen_decoder": Quirk.CODEBOOKS,
    "musicgen_melody": Quirk.CODEBOOKS,
    "musicgen_melody_decoder": Quirk.CODEBOOKS,
    "openai-gpt": Quirk.NO_BLOCK_STEPS,
    "ovis2_5": Quirk.READS_IMAGES_WHOLE,
    "pp_formulanet": Quirk.NO_STATIC_CACHE,
    "prophetnet": Quirk.NO_BLOCK_STEPS,
    "recurrent_gemma": Quirk.NO_BLOCK_STEPS,
    "switch_transformers": Quirk.EXPERT_CAPACITY,
    "xlm": Quirk.NO_BLOCK_STEPS | Quirk.NO_CACHE,
    "zamba": Quirk.NO_STATE_HISTORY,
    "zaya": Quirk.NO_STATE_HISTORY,
}


def has_quirk(model: "PreTrainedModel", quirk: Quirk) -> bool:
    """The model, or the language model inside it."""
    configs = (model.config, model.config.get_text_config(decoder=True))
    return any(quirk in QUIRKS.get(config.model_type, Quirk(0)) for config in configs)
