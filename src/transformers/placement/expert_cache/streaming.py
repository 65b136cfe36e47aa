"""
A pass that needs more experts than there are slots, such as a prompt's.

Those without a slot come in batches on a second stream, each while the GPU computes with the one before it.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .directory import ABSENT
from .row_copies import copy_rows_from_the_host
from .slots import Rows, Slots
from .stacked import view_of_rows


# A batch has this share of a layer's experts. Two are on the GPU at a time.
BATCH_SHARE = 1 / 8

# Takes a view of the layer, the numbers of some pairs of a token and an expert, and the view's row for each
RunPairs = Callable[[nn.Module, Tensor, Tensor], Tensor]


def streamed(
    run_pairs: RunPairs, module: nn.Module, slots: Slots, weights: dict[str, Tensor], ids: Tensor, slot_ids: Tensor
) -> Tensor:
    """The output for each pair. `ids` has its expert, and `slot_ids` that one's slot."""
    ids, slot_ids = torch.stack([ids, slot_ids]).cpu()
    is_missing = slot_ids == ABSENT
    missing, rank = ids[is_missing].unique(return_inverse=True)
    batch_size = max(1, int(BATCH_SHARE * slots.directory.experts))
    batches = missing.split(batch_size)

    # Group 0 has the pairs whose experts are in slots, and the others those of one batch each.
    groups = torch.zeros_like(ids).masked_scatter(is_missing, 1 + rank // batch_size)
    rows = slot_ids.masked_scatter(is_missing, rank % batch_size)
    order = groups.argsort(stable=True)
    sizes = groups.bincount().tolist()
    order, rows = torch.stack([order, rows[order]]).to(slots.gpu)
    pairs_by_group, rows_by_group = order.split(sizes), rows.split(sizes)

    computing = torch.cuda.current_stream(slots.gpu)
    copying = _copying_stream(slots.gpu)

    def start_to_fetch(batch: Tensor) -> Rows:
        arriving = slots.blank_rows(weights, len(batch))
        copying.wait_stream(computing)  # which may have used this memory last
        with torch.cuda.stream(copying):
            for name, source in slots.sources(weights).items():
                copy_rows_from_the_host(source, batch, arriving[name], torch.arange(len(batch), device="cpu"))
        return arriving

    outputs = []
    view = view_of_rows(module, slots.rows, slots.directory.expert_in)
    try:
        for batch, pairs, own_rows in zip(batches, pairs_by_group, rows_by_group):
            arriving = start_to_fetch(batch)
            if len(pairs):
                outputs.append(run_pairs(view, pairs, own_rows))
            view = view_of_rows(module, arriving, batch)
            computing.wait_stream(copying)
    finally:
        computing.wait_stream(copying)  # before memory that it writes to is freed
    outputs.append(run_pairs(view, pairs_by_group[-1], rows_by_group[-1]))
    return torch.cat(outputs)[order.argsort()]


@functools.cache
def _copying_stream(gpu: torch.device) -> torch.cuda.Stream:
    """A high priority gives it a stream of another pool than that of our captures."""
    return torch.cuda.Stream(gpu, priority=-1)
