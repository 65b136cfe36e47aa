"""Fused experts that are called as upstream's `ExpertsInterface` says: with states, ids and the ids' weights."""

from typing import Any

import torch
from torch import Tensor, nn

from ...packed_experts.module import PackedExperts
from ...utils.import_utils import is_cuda_stream_capturing
from .base import Forward
from .directory import ABSENT
from .slots import Slots
from .stacked import StackedCache, view_of_rows
from .streaming import streamed


# They compute each pair of a token and an expert apart, so that the experts' numbers and order change no bit.
PAIRWISE_IMPLEMENTATIONS = ("auto", "batched_mm", "grouped_mm")


class FusedCache(StackedCache):
    def serves(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> bool:
        has_ids = len(args) == 3 and isinstance(args[1], Tensor) and args[1].ndim == 2
        return has_ids and super().serves(module, args, kwargs)

    def _run_on(self, slots: Slots, forward: Forward, module: nn.Module, /, *args: Tensor) -> Tensor:
        states, top_k_index, top_k_weights = args
        weights = self.weights_of(module)
        ids = top_k_index.to(slots.directory.device, torch.long)

        def run(view: nn.Module, rows: Tensor) -> Tensor:
            return forward(view, states, rows.to(top_k_index, non_blocking=True), top_k_weights)

        slots.admit(weights, ids)
        surely_fits = ids.numel() <= slots.count or slots.count == slots.experts
        if not _is_pairwise(module) or (not surely_fits and is_cuda_stream_capturing()):
            experts, rows = _distinct(ids, slots.experts)
            return run(view_of_rows(module, slots.gathered(weights, experts), experts), rows)

        in_slots = view_of_rows(module, slots.rows, slots.directory.expert_in)
        slot_ids = slots.directory.slots_of(ids)
        if surely_fits or ABSENT not in slot_ids:
            return run(in_slots, slot_ids)

        def run_pairs(view: nn.Module, pairs: Tensor, rows: Tensor) -> Tensor:
            own_states = states[pairs // ids.shape[1]]
            return forward(view, own_states, rows.to(top_k_index.dtype)[:, None], top_k_weights.new_ones(len(rows), 1))

        outputs = streamed(run_pairs, module, slots, weights, ids.flatten(), slot_ids.flatten())
        return (outputs.view(*ids.shape, -1) * top_k_weights.unsqueeze(-1)).sum(dim=1).to(states.dtype)


def _is_pairwise(module: Any) -> bool:
    """Others add the experts' results up in the order of their numbers, or may do so."""
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    return isinstance(module, PackedExperts) or implementation in PAIRWISE_IMPLEMENTATIONS


def _distinct(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """As `unique` with its inverse, but padded with ABSENT to a fixed length, so that it needs no wait."""
    length = min(experts, ids.numel())
    ids = ids.clamp(max=experts)
    is_routed = torch.zeros(experts + 1, dtype=torch.long, device=ids.device).index_fill_(0, ids.flatten(), 1)
    flags, routed_first = is_routed[:experts].sort(descending=True, stable=True)
    rows = (is_routed.cumsum(0) - 1)[ids].masked_fill(ids == experts, length)
    return routed_first.masked_fill(flags == 0, ABSENT)[:length], rows
