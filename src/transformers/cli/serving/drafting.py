"""A served model's draft: which requests get it, and the counts that their answers report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel


class Answer(list):
    """Generated tokens, with the `completion_tokens_details` of their usage."""

    details: dict[str, int]


def details_of(tokens: Sequence[int]) -> dict[str, int] | None:
    return getattr(tokens, "details", None)


@dataclass(eq=False)
class ServedDraft:
    """
    Attributes:
        model: None for a target that cannot take the draft.
        tokenizer: None if it is the target's.
        is_seeded: Whether the server has a seed for all requests.
    """

    model: "PreTrainedModel | None" = None
    tokenizer: Any = None
    is_seeded: bool = False

    def generate(self, target: "PreTrainedModel", kwargs: dict[str, Any], seed: int | None = None) -> Answer:
        if self.model is not None and _can_be_drafted(target, kwargs, self.is_seeded or seed is not None):
            drafting = {"assistant_model": self.model, "assistant_tokenizer": self.tokenizer}
            kwargs = drafting | {"num_assistant_tokens_schedule": "measured"} | kwargs
            kwargs["tokenizer"] = getattr(kwargs["tokenizer"], "tokenizer", kwargs["tokenizer"])
        output = target.generate(**kwargs | {"return_dict_in_generate": True})
        sequences = getattr(output, "sequences", output)
        prompt_length = kwargs["input_ids"].shape[-1]
        answer = Answer(sequences[0, prompt_length:].tolist())
        stats = getattr(output, "draft_stats", None)
        accepted = 0 if stats is None else stats.accepted
        drafted = 0 if stats is None else stats.drafted
        answer.details = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": drafted - accepted}
        return answer


def device_for_threads(target: "PreTrainedModel") -> Any:
    """The device to set torch's threads by. A draft on the CPU needs them all, wherever its target is."""
    draft = getattr(getattr(target, "served_draft", None), "model", None)
    return draft.device if draft is not None and draft.device.type == "cpu" else target.device


def _can_be_drafted(target: "PreTrainedModel", kwargs: dict[str, Any], is_seeded: bool) -> bool:
    """Whether this request can use the draft. The others are served as without one."""
    from ...cache_utils import StaticCache
    from ...generation.configuration_utils import ALL_STATIC_CACHE_IMPLEMENTATIONS, GenerationMode

    if "custom_generate" in kwargs or kwargs.get("cache_implementation") == "paged":
        return False
    config, _ = target._prepare_generation_config(None, **kwargs)
    modes = [GenerationMode.GREEDY_SEARCH]
    if not is_seeded:  # the measured schedule reads the clock, so a seed would not repeat its sample
        modes.append(GenerationMode.SAMPLE)
    if config.get_generation_mode() not in modes or config.num_return_sequences > 1 or config.use_cache is False:
        return False
    if config.cache_implementation in ALL_STATIC_CACHE_IMPLEMENTATIONS:
        length = kwargs["input_ids"].shape[-1] + (config.max_new_tokens or config.max_length)
        return StaticCache(target.config, max(length, config.max_cache_len or 0)).is_croppable
    return config.cache_implementation != "quantized"
