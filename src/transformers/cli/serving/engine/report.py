"""Logs, once a model is loaded, where its weights are and which fast paths are on."""

from collections import Counter
from typing import TYPE_CHECKING

from ....generation.decoding.capabilities.blocks import obstacle_to_blocks
from ....generation.decoding.graphs.obstacles import obstacle
from ....placement.blocks import entry_for
from ....placement.expert_cache.attachment import caches_in
from ....placement.formats.wrappers import stored_bytes
from ....placement.offload.pinned import is_pinned
from ....placement.sizes import format_size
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
    chunk = model.generation_config.prefill_chunk_size
    if manager is not None:
        chunk = manager.continuous_batching_config.max_batch_tokens
    logger.info(f"Prompts: read {'whole' if chunk is None else f'in chunks of {chunk} tokens'}")


def _weights(model: "PreTrainedModel") -> str:
    device_map = getattr(model, "hf_device_map", None) or {}
    sizes: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        entry = entry_for(name, device_map)
        if entry is not None and device_map[entry] == "disk":
            place = "on disk"
        elif is_pinned(weight):
            place = "pinned in RAM"
        else:
            place = f"on {weight.device}"
        sizes[place] += stored_bytes(weight)
    return ", ".join(f"{format_size(size)} {place}" for place, size in sizes.items())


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
    if not model.generation_config.use_cuda_graph:
        return "off, with no `--use-cuda-graph`"
    reason = obstacle(model)
    return "on" if reason is None else f"off, as {reason}"
