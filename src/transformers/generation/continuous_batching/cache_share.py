"""The part of a paged cache that one device holds: of every block, the pages of the layers that compute there."""

import threading
from collections.abc import Mapping
from math import ceil, lcm
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .cache import PagedAttentionCache
from .cache_allocators import CachePool


if TYPE_CHECKING:
    from .split_cache import SplitPagedCache


class CacheShare:
    """
    It has the sectors and blocks of the whole cache, under the same numbers, but they are shorter.

    Any type of attention may be given any sector, so a sector is as long as the type with the most pages here needs.
    """

    # These work on one flat tensor and the size of its sectors, and a share has both.
    release_memory = PagedAttentionCache.release_memory
    restore_memory = PagedAttentionCache.restore_memory
    max_num_sectors = PagedAttentionCache._max_num_sectors

    def __init__(self, cache: "SplitPagedCache", device: torch.device, layers: Mapping[int, Any]) -> None:
        """`layers` has, for each layer on `device`, an allocator of that layer alone, which is given its pages."""
        self.device, self.num_sectors = device, cache.num_sectors
        self.max_batch_tokens, self.tokens_per_sector = cache.max_batch_tokens, cache.tokens_per_sector
        self._groups = cache.cache_allocators
        self._layers: dict[str, list[Any]] = {name: [] for name in self._groups}
        for layer in layers.values():
            self._layers[layer.layer_type].append(layer)

        longest = max(group.blocks_per_sector * self.bytes_per_block(name) for name, group in self._groups.items())
        alignment = lcm(*(layer.bytes_per_page for layer in layers.values()))
        self.bytes_per_sector = ceil(longest / alignment) * alignment
        trash_bytes = 2 * self.bytes_per_sector
        size = trash_bytes + self.num_sectors * self.bytes_per_sector
        self.cache_tensor = torch.zeros(size, dtype=torch.uint8, device=device)
        self._host_copy, self._released_address, self._release_lock = None, None, threading.Lock()

        unused_pool = CachePool(0, len(self._groups))  # blocks are handed out by the whole cache
        for group_layers in self._layers.values():
            for position, layer in enumerate(group_layers):
                pages = self.cache_tensor[position * layer.bytes_per_page :]
                layer.register_cache_tensor(self.bytes_per_sector, len(pages) - trash_bytes, pages, unused_pool)

    def bytes_per_block(self, layer_type: str) -> int:
        return len(self._layers[layer_type]) * self._groups[layer_type].bytes_per_page

    def block(self, layer_type: str, block_id: int) -> Tensor:
        """A view of the bytes of that block which are here."""
        sector, position = divmod(block_id, self._groups[layer_type].blocks_per_sector)
        size = self.bytes_per_block(layer_type)
        return self.cache_tensor.narrow(0, sector * self.bytes_per_sector + position * size, size)

    def local_indices(self, layer_type: str, indices: Tensor, rows_per_index: int = 1) -> Tensor:
        """Turns indices into the whole cache into indices into this share. The -1 that pads a block table stays."""
        group, page_count = self._groups[layer_type], len(self._layers[layer_type])
        indices = indices.to(self.device)
        page_length = group.rows_per_token * group.tokens_per_page // rows_per_index
        blocks = indices.div(group.pages_per_block * page_length, rounding_mode="trunc")
        indices = indices.add(blocks, alpha=(page_count - group.pages_per_block) * page_length)
        if spare_pages := self.bytes_per_sector // group.bytes_per_page - group.blocks_per_sector * page_count:
            indices.add_(blocks // group.blocks_per_sector, alpha=spare_pages * page_length)
        return indices
