"""
Keeps a manager right while its model is trained, moved or given another adapter.

A small edit through `.data` may leave no sign. So cached prefixes are forgotten wherever the caller had the model to
itself, between sessions and in a pause, whether or not a change can be seen.
"""

import gc
from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ...placement.hooks import compute_devices
from ...placement.offload.watching import unnoticed
from ..configuration_utils import ContinuousBatchingConfig
from ..decoding.graphs.fingerprint import fingerprint
from ..decoding.graphs.trace import Tracer
from .cache import hook_cached_tensor_meta
from .initialization import resolve_continuous_batching_config
from .split_runner import without_impossible_graphs
from .utils import WorkloadHints


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel
    from .continuous_api import ContinuousBatchingManager, ContinuousBatchProcessor


SAMPLES_PER_WEIGHT = 32


class Placement:
    """Where a manager's model is, which decides its config, its cache and its buffers."""

    def __init__(
        self, model: "PreTrainedModel", config: ContinuousBatchingConfig, hints: WorkloadHints | None
    ) -> None:
        """`config` is as the user gave it."""
        self._model = model
        self._config = config
        self._hints = hints
        self._places = self._current_places()

    def follow(self, manager: "ContinuousBatchingManager") -> None:
        """Before a session. After a move or a cast, the manager starts afresh."""
        self._model.eval()  # as for a new manager
        if (places := self._current_places()) == self._places:
            return
        manager.batch_processor = None
        manager.warmed_up = False
        manager._activation_sizes = None
        gc.collect()  # the new cache is sized by the free memory
        manager.continuous_batching_config = resolve_continuous_batching_config(
            config=self._model.config.get_text_config(),
            cb_config=without_impossible_graphs(self._model, self._config),
            workload_hints=self._hints,
            device=self._model.device,
        )
        self._places = places

    def _current_places(self) -> Any:
        weights = [(weight.device, weight.dtype) for weight in self._model.parameters()]
        return weights, compute_devices(self._model)


class ModelWatch:
    """Drops what a batch processor has from an earlier state of the model: cached prefixes and CUDA graphs."""

    def __init__(self, model: "PreTrainedModel", has_graphs: bool) -> None:
        self._model = model
        self._has_graphs = has_graphs
        self._pass = self._traced_pass()
        self._signs = signs_of(model)

    def before_new_requests(self, processor: "ContinuousBatchProcessor") -> None:
        """An idle manager also notices what was done without a pause, as far as there are signs of it."""
        if processor.scheduler.has_pending_requests():
            return
        if not _on_all_ranks(signs_of(self._model) == self._signs, processor):
            self.assume_changed(processor)

    def assume_changed(self, processor: "ContinuousBatchProcessor") -> None:
        """Graphs read the weights in place, so they are kept while a pass still makes the same calls."""
        _forget_prefixes(processor)
        traced_pass = self._traced_pass()
        if not _on_all_ranks(traced_pass == self._pass, processor):
            processor.inputs_and_outputs.clear_graphs()
        self._pass = traced_pass
        self._signs = signs_of(self._model)

    def _traced_pass(self) -> Any:
        if not self._has_graphs:
            return None
        tracer = Tracer()
        tracer.run(partial(hook_cached_tensor_meta, self._model, num_tokens=2))
        return tracer.trace(), fingerprint(self._model).addresses


def signs_of(model: "PreTrainedModel") -> tuple[Any, ...]:
    """What can be seen of a model's state without reading all of its weights."""
    hooks = [(*module._forward_pre_hooks, *module._forward_hooks) for module in model.modules()]
    return fingerprint(model).attributes, hooks, _sampled_weights(model)


def _sampled_weights(model: "PreTrainedModel") -> list[list[int]]:
    """Some bytes of each weight. A fused optimizer or an edit through `.data` leaves no other sign."""
    by_device = defaultdict(list)
    for weight in model.parameters():
        with unnoticed():  # or a cache of experts would take it for an edit
            values = weight.data
        if type(values) is torch.Tensor and not values.is_meta and values.numel():
            step = max(values.numel() // SAMPLES_PER_WEIGHT, 1) | 1  # odd, so as not to stay in one column
            by_device[values.device].append(values.flatten()[::step].contiguous().view(torch.uint8))
    return [torch.cat(samples).tolist() for samples in by_device.values()]


def _forget_prefixes(processor: "ContinuousBatchProcessor") -> None:
    """Requests that have begun keep their keys, and share them with no later one."""
    cache, scheduler = processor.cache, processor.scheduler
    cache.evict_cached_blocks()
    for allocator in cache.cache_allocators.values():
        allocator.ledger.hash_to_block.clear()
        allocator.ledger.block_to_hash.clear()
    in_ram = [name for name, request in scheduler.waiting_requests.items() if request.is_cpu_offloaded]
    cache.outdated_requests = {name.partition("__child#")[0] for name in [*scheduler.active_requests, *in_ram]}


def _on_all_ranks(holds: bool, processor: "ContinuousBatchProcessor") -> bool:
    """Under tensor parallelism, all ranks must keep the same blocks and graphs."""
    vote = torch.tensor(holds, dtype=torch.int32, device="cpu")
    return bool(processor.distributed_helper.tp_all_reduce_min(vote, on_cpu=True))
