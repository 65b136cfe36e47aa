"""A served model's draft, and which requests get it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...utils import logging
from .tokenizer import tokenizer_of


if TYPE_CHECKING:
    from ...generation.configuration_utils import GenerationConfig
    from ...modeling_utils import PreTrainedModel

logger = logging.get_logger(__name__)

LOOKUP_TOKENS = 15


@dataclass(eq=False)
class ServedDraft:
    """With neither a model nor lookup, it stands for a draft that this target cannot take."""

    model: "PreTrainedModel | None" = None
    # None if it is the target's
    tokenizer: Any = None
    # Whether the server has a seed for all requests
    is_seeded: bool = False
    # Whether lookup drafts with no model
    looks_up: bool = False

    @property
    def is_on(self) -> bool:
        return self.model is not None or self.looks_up

    def added_to(
        self,
        kwargs: dict[str, Any],
        config: "GenerationConfig",
        target: "PreTrainedModel",
        prompt_length: int,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """The arguments of `generate()` with the draft's, if the request can take it. `config` is made from them."""
        is_seeded = self.is_seeded or seed is not None
        if (
            not self.is_on
            or "custom_generate" in kwargs
            or not _can_be_drafted(target, config, prompt_length, is_seeded)
        ):
            return kwargs
        drafting: dict[str, Any] = {"prompt_lookup_num_tokens": LOOKUP_TOKENS}
        if self.model is not None:
            drafting = {"assistant_model": self.model, "assistant_tokenizer": self.tokenizer}
        tokenizer = tokenizer_of(kwargs["tokenizer"])
        needed = {"tokenizer": tokenizer, "return_dict_in_generate": True}
        return drafting | {"num_assistant_tokens_schedule": "measured"} | kwargs | needed

    def options_for_batches(self) -> dict[str, Any]:
        """The arguments of `init_continuous_batching`."""
        if self.model is not None and self.tokenizer is None:
            return {"assistant_model": self.model}
        if self.model is not None:
            logger.warning(
                "Continuous batching goes without `--assistant-model`: it has another tokenizer. Use a draft of "
                "the model's family."
            )
        return {"prompt_lookup_num_tokens": LOOKUP_TOKENS} if self.is_on else {}

    @staticmethod
    def model_with_a_cache(kwargs: dict[str, Any]) -> "PreTrainedModel | None":
        """The draft among these arguments of `generate()`, if that takes an `assistant_cache` for it."""
        from ...cache_utils import DynamicCache

        draft = kwargs.get("assistant_model")
        if draft is None or kwargs["assistant_tokenizer"] is not None or kwargs.get("assistant_early_exit"):
            return None
        return draft if DynamicCache(config=draft.config).is_croppable else None


def draft_of(target: "PreTrainedModel") -> ServedDraft | None:
    """None if the server has no flag for one."""
    return getattr(target, "served_draft", None)


def device_for_threads(target: "PreTrainedModel") -> Any:
    """The device to set torch's threads by. A draft on the CPU needs them all, wherever its target is."""
    draft = getattr(draft_of(target), "model", None)
    return draft.device if draft is not None and draft.device.type == "cpu" else target.device


def _can_be_drafted(
    target: "PreTrainedModel", config: "GenerationConfig", prompt_length: int, is_seeded: bool
) -> bool:
    """The other requests are served as without a draft."""
    from ...cache_utils import StaticCache
    from ...generation.configuration_utils import ALL_STATIC_CACHE_IMPLEMENTATIONS, GenerationMode

    modes = [GenerationMode.GREEDY_SEARCH]
    if not is_seeded:  # the measured schedule reads the clock, so a seed would not repeat its sample
        modes.append(GenerationMode.SAMPLE)
    if config.get_generation_mode() not in modes or config.num_return_sequences > 1 or config.use_cache is False:
        return False
    if config.cache_implementation in ALL_STATIC_CACHE_IMPLEMENTATIONS:
        length = prompt_length + (config.max_new_tokens or config.max_length)
        return StaticCache(target.config, max(length, config.max_cache_len or 0)).is_croppable
    return config.cache_implementation not in ("paged", "quantized")
