"""How much of each GPU is in use. Outside `caching_allocator()`, freed memory goes straight to the driver."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from .allocator import CachingAllocator


capacity: dict[int, int] = {}
used: Counter[int] = Counter()
peak: Counter[int] = Counter()
cache: CachingAllocator | None = None


class Allocation:
    """Lives on a storage, and so as long as it does."""

    size = gpu = 0
    address: int | None = None  # only a caching allocator gives one

    def __init__(self, gpu: int, size: int) -> None:
        unallocated = capacity[gpu] - used[gpu]
        if cache is not None and size:
            block = cache.take(gpu, size, unallocated)
            if block is None:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. Wanted {size} bytes on GPU {gpu}, with {cache.idle_bytes(gpu)} in the cache."
                )
            self._cache = cache
            self._segment, self.address = block
        elif size > unallocated:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Wanted {size} bytes on GPU {gpu}, with {capacity[gpu] - used[gpu]} free."
            )
        self.gpu, self.size = gpu, size
        used[gpu] += size
        peak[gpu] = max(peak[gpu], used[gpu])

    def __del__(self, used: Counter[int] = used) -> None:  # the global may be gone at exit
        used[self.gpu] -= self.size
        if self.address is not None:
            self._cache.give_back(self._segment, self.address, self.size)


def reserved(gpu: int) -> int:
    return used[gpu] + (cache.idle_bytes(gpu) if cache is not None else 0)


def empty_cache() -> None:
    if cache is not None:
        cache.empty_cache()


@contextmanager
def caching_allocator() -> Iterator[None]:
    """In here memory is cached in segments, and a tensor's `data_ptr()` is made up and used again, as on CUDA."""
    global cache
    cache = CachingAllocator()
    try:
        yield
    finally:
        cache = None


def resize(storage: Any, size: int) -> Any:
    """`UntypedStorage.resize_`, which no mode sees. As on CUDA, the new memory is taken before the old is freed."""
    if hasattr(storage, "_allocation"):
        storage._allocation = Allocation(storage._gpu, size)
    return torch._C.StorageBase.resize_(storage, size)


@contextmanager
def free_memory(sizes: dict[int, int]) -> Iterator[None]:
    """Leaves just `sizes` bytes free on these GPUs."""
    gc.collect()  # or a collection inside the block would add the memory of earlier work
    before = dict(capacity)
    capacity.update({gpu: used[gpu] + size for gpu, size in sizes.items()})
    try:
        yield
    finally:
        capacity.update(before)


def attention_kernel(query: torch.Tensor, has_mask: bool, is_grouped: bool) -> SDPBackend:
    """SDPA's choice. Only on compute capability 9 and 10 does cuDNN come before the math kernel, which takes all."""
    kernels, head_dim = torch.backends.cuda, query.shape[-1]
    is_half = query.element_size() == 2
    is_aligned = head_dim * query.element_size() % 16 == 0
    suits = {
        SDPBackend.FLASH_ATTENTION: kernels.flash_sdp_enabled() and is_half and head_dim <= 256 and not has_mask,
        SDPBackend.EFFICIENT_ATTENTION: kernels.mem_efficient_sdp_enabled() and is_aligned and not is_grouped,
        SDPBackend.MATH: kernels.math_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: kernels.cudnn_sdp_enabled() and is_half and is_aligned and head_dim <= 128,
    }
    first = [SDPBackend.CUDNN_ATTENTION] if torch.cuda.get_device_capability()[0] in (9, 10) else []
    return next((kernel for kernel in (*first, *suits) if suits[kernel]), SDPBackend.ERROR)


def attention_scratch(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, is_grouped: bool) -> int:
    """What SDPA allocates inside. Its math kernel holds the scores twice, and a flag for each."""
    size = mask.numel() * query.element_size() if mask is not None and mask.dtype is torch.bool else 0
    if attention_kernel(query, mask is not None, is_grouped) != SDPBackend.MATH:
        return size
    scores = query.numel() // query.shape[-1] * key.shape[-2]
    # In float32, with a causal mask if there is no other
    return (size or 4 * query.shape[-2] * key.shape[-2]) + (2 * 4 + 1) * scores + 4 * query.numel()
