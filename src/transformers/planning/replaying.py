"""What `use_cuda_graph=True` takes beyond plain decoding."""

import sys

from ..generation.decoding.graphs.capacity import capacity_for, cross_capacity_for
from .layer_memory import FLOAT32, SCORE_COPIES, LayerMemory
from .workload import Workload


# A recurrent state is in the static cache too, and a graph's check holds it from before and after a step.
STATE_COPIES = 3
# The buffers from which graphs read masks and positions, in bytes for each token
BUFFER_BYTES = 32
# With a draft: a round's block, and the shorter ones with which calls end
GRAPHS_WITH_DRAFT = 4
LONGEST_REPLAYED_BLOCK = 4


def capacity(length: int) -> int:
    """The most tokens that a static cache gets in calls of up to `length`."""
    return capacity_for(length, length, sys.maxsize)


def static_cache(layer: LayerMemory, length: int) -> int:
    """For one row. The keys of full attention lie in the static cache alone, and all else is held in both caches."""
    shared = length if layer.window is None else 0
    encoded = layer.encoder_length or cross_capacity_for(length)
    return (
        layer.key_values * (capacity(length) - shared) + layer.cross_key_values * encoded + STATE_COPIES * layer.state
    )


def graph_pools(layer: LayerMemory | None, length: int, workload: Workload, logits: int, unpacking: int) -> int:
    """
    Each graph keeps the room of its step, which blocks use in turn.

    `logits` is the bytes of one token's, and `unpacking` the room in which a step unpacks a quantized weight.
    """
    graphs = 1 if workload.block == 1 else GRAPHS_WITH_DRAFT
    count = min(workload.block, LONGEST_REPLAYED_BLOCK)
    room = logits * count
    if layer is not None:
        # Under a mask, grouped keys and values are written out for each query head.
        repeated = layer.key_values * layer.group if layer.group > 1 else 0
        scores = FLOAT32 * count * (SCORE_COPIES * layer.heads if layer.is_eager else 1)
        room += layer.activations * count + (repeated + scores) * capacity(length) + layer.state
    return workload.rows * (graphs * room + BUFFER_BYTES * capacity(length)) + graphs * unpacking
