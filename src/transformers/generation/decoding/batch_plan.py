"""Decides what drafts under continuous batching. What cannot is left out, and the log says why."""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...placement.hooks import compute_devices
from ...placement.module_views import unwrapped
from ...placement.refusals import No
from ...utils import logging
from ..configuration_utils import ContinuousBatchingConfig, GenerationConfig
from .capabilities.blocks import obstacle_to_blocks
from .capabilities.positions import first_rescaling
from .capabilities.vocabulary import shares_vocabulary
from .proposers.paged_runner import obstacle_to_paging
from .settings import LENGTH, SCHEDULE, THRESHOLD, DraftSettings, draft_settings, note_call_settings


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel

logger = logging.get_logger(__name__)

DRAFT_OPTIONS = ("assistant_model", "prompt_lookup_num_tokens", LENGTH, SCHEDULE, THRESHOLD)


@dataclass(frozen=True)
class BatchPlan:
    """A manager that is kept serves only calls with an equal plan."""

    # None for lookup alone
    draft_model: "PreTrainedModel | None"
    settings: DraftSettings
    # The devices and the dtype of that model
    draft_placement: tuple[Any, ...]

    def synchronous(self, config: ContinuousBatchingConfig) -> ContinuousBatchingConfig:
        """A draft continues the latest token, so the next batch cannot be prepared ahead."""
        config = copy.copy(config)
        config.use_async_batching = False
        return config


def take_draft_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs.pop(name) for name in DRAFT_OPTIONS if name in kwargs}


def plan_batches(
    model: "PreTrainedModel",
    config: GenerationConfig | None,
    batching: ContinuousBatchingConfig | None,
    options: dict[str, Any],
) -> BatchPlan | None:
    """None if nothing drafts. `options` win over `config`."""
    if unknown := sorted(options.keys() - DRAFT_OPTIONS):
        raise TypeError(f"Continuous batching got an unexpected keyword argument {unknown[0]!r}.")
    config = copy.copy(config or getattr(model, "generation_config", None) or GenerationConfig())
    if options.get("prompt_lookup_num_tokens") is not None:
        config.prompt_lookup_num_tokens = options["prompt_lookup_num_tokens"]
    draft = options.get("assistant_model")
    if draft is None and not config.prompt_lookup_num_tokens:
        return None
    if isinstance(draft, str):
        raise ValueError(f"`assistant_model` must be a model. Load {draft!r} with `from_pretrained`.")

    draft = None if draft is None else unwrapped(draft)
    note_call_settings(config, options)
    settings = draft_settings(config, draft)
    if no := _against_drafts(model, batching):
        logger.warning(f"Continuous batching goes without a draft: {no}")
        return None
    if draft is not None and (no := _against_the_model(model, draft)):
        logger.warning(f"Continuous batching goes without `assistant_model`: {no}")
        draft = None
    if draft is None:
        return BatchPlan(None, settings, ()) if settings.lookup_tokens else None
    return BatchPlan(draft, settings, (draft.dtype, compute_devices(draft)))


def _against_drafts(model: "PreTrainedModel", batching: ContinuousBatchingConfig | None) -> No | None:
    if no := obstacle_to_blocks(model):
        return no
    if batching is not None and batching.use_async_batching:
        return No("asynchronous batching has one token in flight", "Leave `use_async_batching` out")
    if getattr(model, "_device_mesh", None) is not None:
        return No("its ranks could draft different tokens", "Split the model with a device map")
    if first_rescaling(model.config) is not None:
        return No("its RoPE rescales by the longest text of a pass", "Use `generate()`")
    return None


def _against_the_model(model: "PreTrainedModel", draft: "PreTrainedModel") -> No | None:
    if not shares_vocabulary(model.config, draft.config):
        return No("it has another tokenizer", "Use a draft of the target's family")
    if reason := obstacle_to_paging(draft):
        return No(reason, 'Use a draft that has only attention layers, loaded with `attn_implementation="sdpa"`')
    return None
