"""Whether a call can be drafted for at all."""

from typing import Any

from ...cache_utils import Cache, EncoderDecoderCache
from ..configuration_utils import GenerationConfig
from .settings import draft_config


# These return no cache, or cannot continue theirs by several tokens at once.
WITHOUT_BLOCK_STEPS = ("blt", "cpmant", "kyutai_speech_to_text", "openai-gpt", "prophetnet", "recurrent_gemma", "xlm")
# These can take back only their latest pass, which is enough for a draft and not for a target.
WITHOUT_STATE_HISTORY = ("zamba", "zaya")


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
