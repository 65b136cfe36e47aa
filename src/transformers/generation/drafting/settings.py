"""How to draft, and whether a call can be drafted for at all."""

import copy
from typing import Any

from ...cache_utils import Cache, EncoderDecoderCache
from ...utils import logging
from ..configuration_utils import GenerationConfig


logger = logging.get_logger(__name__)


SETTINGS = (
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "assistant_overlap",
    "assistant_lookbehind",
    "target_lookbehind",
)
# These return no cache, or cannot continue theirs by several tokens at once.
WITHOUT_BLOCK_STEPS = ("blt", "cpmant", "openai-gpt", "prophetnet", "recurrent_gemma", "xlm")
# These can take back only their latest pass, which is enough for a draft and not for a target.
WITHOUT_STATE_HISTORY = ("zamba", "zaya")
# Embeddings are padded for speed, by a few rows.
MAX_PADDING_ROWS, MAX_PADDING_SHARE = 1024, 0.25


def note_call_settings(generation_config: GenerationConfig, kwargs: dict[str, Any]) -> None:
    """Records what the caller set, before defaults fill the rest. A config may be prepared more than once."""
    noted = getattr(generation_config, "_call_draft_settings", None)
    if noted is None:
        noted = {name: value for name in SETTINGS if (value := getattr(generation_config, name, None)) is not None}
    generation_config._call_draft_settings = noted | {name: kwargs[name] for name in SETTINGS if name in kwargs}


def call_settings(generation_config: GenerationConfig) -> dict[str, Any]:
    return getattr(generation_config, "_call_draft_settings", {})


def draft_config(generation_config: GenerationConfig, assistant_model: Any) -> GenerationConfig:
    """A copy of the draft's generation config, in which the call's settings win and defaults fill the rest."""
    config = copy.copy(getattr(assistant_model, "generation_config", None) or GenerationConfig())
    defaults = config._get_default_generation_params() | {"assistant_overlap": False}
    from_call = call_settings(generation_config)
    for name in SETTINGS:
        values = (from_call.get(name), getattr(config, name, None), defaults[name])
        setattr(config, name, next(value for value in values if value is not None))
    # None turns the check off, where the other settings have no such meaning.
    if from_call.get("assistant_confidence_threshold", True) is None:
        config.assistant_confidence_threshold = 0
    return config


def shares_vocabulary(config: Any, assistant_config: Any) -> bool:
    """Whether two models seem to have one tokenizer. A wrong guess makes a useless draft, and never a wrong token."""
    first, second = config.get_text_config(), assistant_config.get_text_config()
    smaller, larger = sorted([first.vocab_size, second.vocab_size])
    if smaller == larger:
        return True
    is_padding = larger - smaller <= min(MAX_PADDING_ROWS, MAX_PADDING_SHARE * larger)
    names = ("bos_token_id", "eos_token_id")
    return is_padding and any(getattr(first, name, None) == getattr(second, name, None) for name in names)


def validate_drafting(model: Any, generation_config: GenerationConfig, mode_kwargs: dict[str, Any]) -> None:
    """Refuses, before any forward, the calls that cannot give the result of plain decoding."""
    assistant_model, assistant_cache = mode_kwargs.get("assistant_model"), mode_kwargs.get("assistant_cache")
    if assistant_cache is not None:
        if not isinstance(assistant_cache, Cache) or isinstance(assistant_cache, EncoderDecoderCache):
            raise ValueError(f"`assistant_cache` must be a `DynamicCache`, but is a {type(assistant_cache).__name__}.")
        if model.config.is_encoder_decoder or not assistant_cache.is_croppable:
            raise ValueError("`assistant_cache` needs decoder-only models, and a cache that can be cropped.")
    if generation_config.use_cache is False:
        raise ValueError("Assisted decoding requires a cache, so it cannot be used with `use_cache=False`.")
    sides: list[Any] = [model, assistant_model] if hasattr(assistant_model, "generate") else [model]
    for side in sides:
        unfit = WITHOUT_BLOCK_STEPS + WITHOUT_STATE_HISTORY * (side is model)
        if side.config.model_type in unfit or not side._supports_default_dynamic_cache():
            raise ValueError(
                "Assisted decoding requires a cache that can take several tokens and be cropped again, and "
                f"{type(side).__name__} has none."
            )
    settings = draft_config(generation_config, assistant_model)
    if settings.assistant_overlap not in (True, False):
        raise ValueError(f"`assistant_overlap` must be True or False, but is {settings.assistant_overlap!r}.")
    count = settings.num_assistant_tokens
    if isinstance(count, str) or count < 0:
        raise ValueError(f"`num_assistant_tokens` must be a number that is 0 or more, but is {count!r}.")
    early_exit = generation_config.assistant_early_exit
    if early_exit is not None and not 0 < early_exit <= (depth := model.config.get_text_config().num_hidden_layers):
        raise ValueError(f"`assistant_early_exit` must be a number of layers from 1 to {depth}, but is {early_exit}.")


def validate_other_generator(generation_config: GenerationConfig, batch_size: int, assistant_cache: Any) -> None:
    """For all drafts but a model that shares the target's tokenizer."""
    needs = "needs an `assistant_model` that shares the target's tokenizer and reads none of its states"
    if batch_size > 1:
        raise ValueError(f"assisted generate is only supported for batch_size = 1 here: a batch {needs}.")
    if assistant_cache is not None:
        raise ValueError(f"`assistant_cache` {needs}.")
    if generation_config.assistant_overlap:
        warn_takes_turns(f"overlap {needs}")


def warn_takes_turns(reason: str) -> None:
    logger.warning_once(f"`assistant_overlap` is ignored, and the draft takes turns with the target: {reason}.")
