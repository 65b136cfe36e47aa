"""Refuses, before any forward, the calls with a draft that cannot give the result of plain decoding."""

import inspect
from typing import TYPE_CHECKING, Any

from ...cache_utils import Cache, EncoderDecoderCache
from ..configuration_utils import GenerationConfig
from .capabilities.blocks import has_learned_prompt
from .capabilities.model_names import Quirk, has_quirk
from .runners.caches import layers_of
from .settings import draft_settings


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel


def validate_drafting(model: "PreTrainedModel", config: GenerationConfig, mode_kwargs: dict[str, Any]) -> None:
    """All that can be told before `generate()` has prepared its inputs."""
    draft = mode_kwargs.get("assistant_model")
    if config.use_cache is False:
        raise ValueError("Assisted decoding requires a cache, so it cannot be used with `use_cache=False`.")
    if mode_kwargs.get("assistant_cache") is not None:
        _check_draft_cache(model, mode_kwargs["assistant_cache"])
    _check_target(model, config)
    if isinstance(draft, str):
        raise ValueError(f"`assistant_model` must be a model. Load {draft!r} with `from_pretrained`.")
    if hasattr(draft, "generate"):
        _check_draft(model, draft)
    draft_settings(config, draft)


def require_croppable(cache: Cache | None) -> None:
    if cache is None or not cache.is_croppable:
        layers = sorted({type(layer).__name__ for layer in layers_of(cache) if not layer.is_croppable})
        raise ValueError(
            "Assisted decoding requires a cache that can be cropped to restore the states after draft "
            f"verification, and this {type(cache).__name__} cannot: it has {', '.join(layers) or 'no layers'}."
        )


def _check_draft_cache(model: "PreTrainedModel", cache: Any) -> None:
    if not isinstance(cache, Cache) or isinstance(cache, EncoderDecoderCache):
        raise ValueError(f"`assistant_cache` must be a `DynamicCache`, but is a {type(cache).__name__}.")
    if model.config.is_encoder_decoder or not cache.is_croppable:
        raise ValueError("`assistant_cache` needs decoder-only models, and a cache that can be cropped.")


def _check_target(model: "PreTrainedModel", config: GenerationConfig) -> None:
    _require_block_steps(model, has_quirk(model, Quirk.NO_STATE_HISTORY))
    if has_learned_prompt(model):
        raise ValueError("Assisted decoding cannot verify with a learned prompt: PEFT feeds it one token at a time.")
    early_exit = config.assistant_early_exit
    if early_exit is not None and not 0 < early_exit <= (depth := model.config.get_text_config().num_hidden_layers):
        raise ValueError(f"`assistant_early_exit` must be a number of layers from 1 to {depth}, but is {early_exit}.")


def _check_draft(model: "PreTrainedModel", draft: "PreTrainedModel") -> None:
    _require_block_steps(draft)
    if has_quirk(draft, Quirk.CODEBOOKS):
        raise ValueError(f"{type(draft).__name__} cannot draft: it writes several codebooks at each step.")
    if type(draft) is not type(model) and _needs_an_image(draft):
        raise ValueError(
            f"A whole {type(draft).__name__} cannot draft: it needs `pixel_values` at every step. Pass a language "
            "model as `assistant_model`."
        )


def _require_block_steps(model: "PreTrainedModel", lacks_history: bool = False) -> None:
    if lacks_history or has_quirk(model, Quirk.NO_BLOCK_STEPS) or not model._supports_default_dynamic_cache():
        raise ValueError(
            "Assisted decoding requires a cache that can take several tokens and be cropped again, and "
            f"{type(model).__name__} has none."
        )


def _needs_an_image(model: "PreTrainedModel") -> bool:
    pixels = inspect.signature(model.forward).parameters.get("pixel_values")
    return pixels is not None and (pixels.default is pixels.empty or has_quirk(model, Quirk.NEEDS_AN_IMAGE))
