"""The figures of a call, from its record."""

import math
from typing import TYPE_CHECKING, Any

from torch import nn

from ..generation.decoding.capabilities.speed import shares_of_experts
from ..placement.call_record import CallRecord
from ..placement.expert_cache.attachment import caches_in
from ..placement.expert_cache.tally import Counts, counts_between
from ..placement.formats.wrappers import stored_bytes
from ..placement.hooks import own_tensors
from ..placement.offload.pinned import is_pinned


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


def call_figures(model: "PreTrainedModel", record: CallRecord) -> dict[str, Any]:
    """This is where the host waits for what a GPU has counted."""
    counts = [counts_between(record.counts_at_start[each], end) for each, end in record.counts_at_end.items()]
    cached = Counts(*map(sum, zip(*counts))) if counts else None
    read_in_place = _bytes_read_in_place(model, record)
    return {
        "steps": record.steps,
        "steps_replayed": record.replayed_steps,
        "draft_steps_replayed": record.replayed_draft_steps,
        "bytes_fetched": record.copied_bytes + (cached.fetched_bytes if cached else 0) + read_in_place,
        # The part of them that is modelled, and not counted
        "bytes_read_in_place": read_in_place,
        "expert_cache_hits": cached and cached.needed - cached.missed,
        "expert_cache_misses": cached and cached.missed,
        "tokens_drafted": record.drafted,
        "tokens_accepted": record.accepted,
    }


def _bytes_read_in_place(model: "PreTrainedModel", record: CallRecord) -> int:
    """A kernel reads pinned weights unseen. A pass reads all dense ones, and is taken to choose experts at random."""
    if not record.steps or not record.input_shape:
        return 0
    rows = record.input_shape[0] * record.rows_per_prompt
    prompt_length = record.input_shape[1] if len(record.input_shape) > 1 else 1
    chunk = min(record.prefill_chunk_size or prompt_length, prompt_length) or 1
    prompt_passes = max(math.ceil(prompt_length / chunk), 1)
    tokens_per_step = rows + record.drafted / record.steps

    is_encoder_decoder = model.config.is_encoder_decoder
    head = model.get_output_embeddings()
    decoding = {*model.get_decoder().modules(), head} if is_encoder_decoder else set(model.modules())
    cached = caches_in(model)
    shares = shares_of_experts(model)
    total = 0.0
    for module in model.modules():
        if module in cached or isinstance(module, nn.Embedding):
            continue
        size = sum(stored_bytes(tensor) for tensor in own_tensors(module) if is_pinned(tensor))
        unread = 1 - shares.get(module, 1.0)
        total += size * prompt_passes * (1 - unread ** (rows * chunk))
        if module in decoding:
            total += size * (record.steps - 1) * (1 - unread**tokens_per_step)
    return round(total)
