"""Logs, once a model is loaded, where its weights are and which fast paths are on."""

from typing import TYPE_CHECKING

import torch

from ....generation.decoding.capabilities.blocks import obstacle_to_blocks
from ....placement.choices import REPLAY, choices_of, prefill_chunk_of
from ....placement.expert_cache.attachment import caches_in
from ....placement.sizes import format_size
from ....planning.report import explain_placement
from ....planning.report_places import PINNED
from ....utils import logging
from ..drafting import draft_of


if TYPE_CHECKING:
    from ....generation.continuous_batching import ContinuousBatchingManager
    from ....modeling_utils import PreTrainedModel

logger = logging.get_logger(__name__)


def log_setup(model: "PreTrainedModel", prefixes: str, manager: "ContinuousBatchingManager | None") -> None:
    """`prefixes` says whether those are reused."""
    logger.info(f"Weights: {_weights(model)}")
    if caches := caches_in(model):
        logger.info(f"Cache of experts: on, for {len(caches)} modules")
    if not model.can_generate():
        return
    logger.info(f"Continuous batching: {'off' if manager is None else 'on'}")
    logger.info(f"Draft: {_draft(model, manager)}")
    logger.info(f"Replay: {_replay(model, manager)}")
    logger.info(f"Reuse of prefixes: {prefixes}")
    chunk = prefill_chunk_of(model)
    if manager is not None:
        chunk = manager.continuous_batching_config.max_batch_tokens
    logger.info(f"Prompts: read {'whole' if chunk is None else f'in chunks of {chunk} tokens'}")


def _weights(model: "PreTrainedModel") -> str:
    rows = explain_placement(model).to_dict()["devices"]
    return ", ".join(f"{format_size(row['weights'])} {_where(row['device'])}" for row in rows)


def _where(place: int | str) -> str:
    if place == PINNED:
        return "pinned in RAM"
    return "on disk" if place == "disk" else f"on {torch.device(place)}"


def _draft(model: "PreTrainedModel", manager: "ContinuousBatchingManager | None") -> str:
    draft = draft_of(model)
    if draft is None:
        return "off, with neither `--assistant-model` nor `--prompt-lookup`"
    if found := obstacle_to_blocks(model):
        return f"off, as {found.reason}"
    draft_model = draft.model
    is_on = draft.is_on
    if manager is not None:
        is_on = manager.batch_processor.drafting is not None
        draft_model = manager._draft_plan.draft_model if is_on else None
    if not is_on:
        return "off, for the reason above"
    return "lookup" if draft_model is None else f"lookup, and a model with {_weights(draft_model)}"


def _replay(model: "PreTrainedModel", manager: "ContinuousBatchingManager | None") -> str:
    if manager is not None:
        return "on" if any(manager.continuous_batching_config.cuda_graph_booleans) else "off"
    is_asked = model.generation_config.use_cuda_graph or choices_of(model) is not None
    if not is_asked:
        return "off, with neither `--device planned` nor `--use-cuda-graph`"
    verdict = explain_placement(model).to_dict()["fast_paths"][REPLAY]
    return "on" if verdict["on"] else f"off, as {verdict['reason']}"
