"""The paged cache of a model that computes on several devices."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...placement.captures import capture_lock, synchronize
from ...placement.hooks import compute_devices
from ...placement.ram import available_ram
from .cache import PagedAttentionCache
from .cache_share import CacheShare


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel


def build_cache(model: "PreTrainedModel", cached_tensor_meta: dict[int, Any], **settings: Any) -> PagedAttentionCache:
    """Upstream's cache for a model on one device. `settings` are the other arguments of that class."""
    used = {keys_device for (_, _, keys_device), _ in cached_tensor_meta.values()}
    used |= {device for device in compute_devices(model) if device.type != "cpu"}
    if others := sorted(used - {settings["device"]}, key=str):
        return SplitPagedCache(others, cached_tensor_meta=cached_tensor_meta, **settings)
    return PagedAttentionCache(cached_tensor_meta=cached_tensor_meta, **settings)


class SplitPagedCache(PagedAttentionCache):
    """
    Keeps each layer's pages where the layer makes its keys.

    Blocks are numbered, handed out and shared as in one cache, whose `cache_tensor` is on `meta`. The values are in
    `shares`, one per device. The first is that of `device`, which has the inputs and samples the tokens.
    """

    def __init__(
        self,
        other_devices: list[torch.device],
        config: Any,
        continuous_batching_config: Any,
        device: torch.device,
        cached_tensor_meta: dict[int, Any],
        dtype: torch.dtype,
    ) -> None:
        super().__init__(config, continuous_batching_config, torch.device("meta"), cached_tensor_meta, dtype)
        self.device, self._max_memory_percent = device, continuous_batching_config.max_memory_percent

        layers: dict[torch.device, dict[int, Any]] = {each: {} for each in (device, *other_devices)}
        for name, group in self.cache_allocators.items():
            for index in group.layer_indices:
                (_, _, keys_device), _ = cached_tensor_meta[index]
                layers[keys_device][index] = self.layer_to_allocator[index] = self._create_allocator(
                    continuous_batching_config, name, group.index, [index], cached_tensor_meta
                )
        self.shares = [CacheShare(self, *each) for each in layers.items()]
        self._layer_to_share = {index: share for share in self.shares for index in layers[share.device]}

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        share, layer = self._layer_to_share[layer_idx], self.layer_to_allocator[layer_idx]
        uses_block_table = kwargs.get("block_table") is not None
        rows_per_index = layer.tokens_per_page if uses_block_table else 1
        for name in ["block_table"] if uses_block_table else ["read_index", "write_index"]:
            kwargs[name] = by_group = list(kwargs[name])  # other layers get the same list
            by_group[layer.index] = share.local_indices(layer.layer_type, by_group[layer.index], rows_per_index)
        # A map that cuts through the attention may make its keys and its values apart.
        return super().update(key_states.to(share.device), value_states.to(share.device), layer_idx, kwargs)

    def perform_cache_copy(self, copy_src_and_dst: dict[str, tuple[list[int], list[int]]]) -> None:
        for name, (sources, destinations) in copy_src_and_dst.items():
            for share in self.shares:
                for source, destination in zip(sources, destinations):
                    share.block(name, destination).copy_(share.block(name, source))

    def save_blocks(self, layer_type: str, block_ids: list[int], host_blocks: Tensor, host_ids: list[int]) -> None:
        for on_device, on_host in self._parts(layer_type, block_ids, host_blocks, host_ids):
            on_host.copy_(on_device, non_blocking=True)
        self.synchronize()  # no stream orders these copies before another GPU's use of the same RAM

    def load_blocks(self, layer_type: str, block_ids: list[int], host_blocks: Tensor, host_ids: list[int]) -> None:
        for on_device, on_host in self._parts(layer_type, block_ids, host_blocks, host_ids):
            on_device.copy_(on_host, non_blocking=True)
        self.synchronize()

    def _parts(
        self, layer_type: str, block_ids: list[int], host_blocks: Tensor, host_ids: list[int]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """A block in RAM is its parts from all shares, one after another."""
        sizes = [share.bytes_per_block(layer_type) for share in self.shares]
        for block_id, host_id in zip(block_ids, host_ids):
            yield from zip(
                (share.block(layer_type, block_id) for share in self.shares), host_blocks[host_id].split(sizes)
            )

    def synchronize(self) -> None:
        for share in self.shares:
            synchronize(share.device)

    def release_memory(self) -> int:
        with self._release_lock, capture_lock():
            return sum(share.release_memory() for share in self.shares if share.bytes_per_sector)

    def restore_memory(self) -> bool:
        with capture_lock():
            is_at_same_address = [share.restore_memory() for share in self.shares]
        return all(is_at_same_address)

    def _max_num_sectors(
        self, available_bytes: int, probe_static_bytes: int | None, bytes_per_cache_token: int, *activations: Any
    ) -> int:
        """The least that any device has room for. `activations` are per share, and the rest is about `device`."""
        counts = []
        inputs: tuple[int | None, float]  # what does not grow with the cache, and the bytes per token that do
        for share, *peaks in zip(self.shares, *(np.broadcast_to(each, len(self.shares)) for each in activations)):
            if share.device == self.device and share.device.type != "cpu":
                room, inputs = available_bytes, (probe_static_bytes, bytes_per_cache_token)
            else:
                room = int((free_bytes(share.device) + len(share.cache_tensor)) * self._max_memory_percent)
                # The cost of a sector is a divisor, also on a device without pages.
                inputs = (None, bytes_per_cache_token if share.device == self.device else sys.float_info.epsilon)
            try:
                counts.append(share.max_num_sectors(room, *inputs, *peaks))
            except MemoryError as error:
                raise MemoryError(f"On {share.device}: {error}") from None
        return min(counts)


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return available_ram()
    module = torch.get_device_module(device)
    with capture_lock():
        module.empty_cache()
    return module.mem_get_info(device)[0]
