"""What running a batch takes when a model is split or offloaded."""

import copy
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from ...placement.expert_cache.attachment import caches_in
from ...placement.hooks import compute_devices, has_offloaded_weights
from ...placement.operands import AlignOperands
from .model_runner import ModelRunner
from .utils import logger, pop_peak_memory


def without_impossible_graphs(model: nn.Module, config: Any) -> Any:
    """`config` itself, unless a graph cannot hold a step of `model`."""
    if len(devices := compute_devices(model)) > 1:
        reason = f"a graph cannot span {' and '.join(sorted(map(str, devices)))}"
    elif has_offloaded_weights(model):
        reason = "a graph cannot hold the loading of offloaded weights (`offload_pinned=True` needs none)"
    elif caches_in(model):
        reason = "its graphs would do without the cache of experts"
    else:
        return config
    asks_by_padding = config.q_padding_interval_size or config.kv_padding_interval_size
    if any(config.cuda_graph_booleans) or (config.use_cuda_graph is None and asks_by_padding):
        logger.warning(
            f"`use_cuda_graph` is ignored for continuous batching with {type(model).__name__}: {reason}. Leave it "
            "out, or call `generate()`, which replays a split or pinned model."
        )
    config = copy.copy(config)
    config.use_cuda_graph = False
    return config


class SplitModelRunner(ModelRunner):
    """Its probe measures the devices of all shares of the cache, in the forward passes that one device needs."""

    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        self._peaks: dict[tuple, Any] = {}  # by batch, so that each runs once
        self._asked_share = 0

    def _forward_process_and_sample(self, model: nn.Module, *batch: Any) -> None:
        # If a wrapper was dispatched, such as PEFT's, this call passes by its hook, which would bring the logits back.
        with nullcontext() if hasattr(model, "_hf_hook") else AlignOperands():
            super()._forward_process_and_sample(model, *batch)

    def _read_memory(self, device: torch.device) -> np.ndarray:
        """What is allocated, and its peak, each by share."""
        return np.array([pop_peak_memory(share.device) or (0, 0) for share in self.cache.shares]).T

    def _measure_peak_memory(self, model: nn.Module, *batch: int, **options: bool) -> list[int]:
        if (key := (*batch, *options.items())) not in self._peaks:
            self._peaks[key] = np.broadcast_arrays(*super()._measure_peak_memory(model, *batch, **options))
        return [int(by_share[self._asked_share]) for by_share in self._peaks[key]]

    def _measure_batch_activations(self, model: nn.Module) -> tuple[np.ndarray, ...]:
        """Each of upstream's figures, by share."""
        figures = []
        for index in range(len(self.cache.shares)):
            self._asked_share = index
            figures.append(super()._measure_batch_activations(model))
        return tuple(np.array(figures).T)
