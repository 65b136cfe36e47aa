"""
The segments of torch's caching allocator, for the tests that ask for them with `caching_allocator()`.

A freed block stays in its segment, and the driver gets a segment back only when all of it is free. A capture takes its
blocks from a pool of its own. There is no rounding, and the free bytes of a segment count as one block.
"""

import itertools
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass


Pool = tuple[int, int]
# Far above real addresses, so that to read one fails
_new_addresses = itertools.count(2**60, 2**40)
# How many graphs and captures use each pool, by GPU
pool_users: Counter[tuple[int, Pool]] = Counter()
# By thread: the GPU and the pool of its capture
captures: dict[int, tuple[int, Pool]] = {}


@dataclass(eq=False)
class Segment:
    gpu: int
    pool: Pool | None
    size: int
    free: int


class CachingAllocator:
    def __init__(self) -> None:
        self._segments: list[Segment] = []
        self._freed_addresses: dict[int, list[int]] = defaultdict(list)

    def idle_bytes(self, gpu: int) -> int:
        return sum(segment.free for segment in self._segments if segment.gpu == gpu)

    def take(self, gpu: int, size: int, unallocated: int) -> tuple[Segment, int] | None:
        """A block's segment and address, if there is room. The address that was freed last is given first."""
        capture_gpu, pool = captures.get(threading.get_ident(), (None, None))
        if capture_gpu != gpu:
            pool = None
        fitting = [each for each in self._segments if (each.gpu, each.pool) == (gpu, pool) and each.free >= size]
        if not fitting:
            if size > unallocated - self.idle_bytes(gpu):
                self.empty_cache()
            if size > unallocated - self.idle_bytes(gpu):
                return None
            fitting = [Segment(gpu, pool, size, size)]
            self._segments += fitting
        segment = min(fitting, key=lambda each: each.free)
        segment.free -= size
        freed = self._freed_addresses[gpu]
        return segment, freed.pop() if freed else next(_new_addresses)

    def give_back(self, segment: Segment, address: int, size: int) -> None:
        segment.free += size
        self._freed_addresses[segment.gpu].append(address)

    def empty_cache(self) -> None:
        """Nothing is returned from a GPU that is being captured, nor from a pool that is in use."""
        captured = {gpu for gpu, _ in captures.values()}
        self._segments = [
            segment
            for segment in self._segments
            if segment.free < segment.size
            or segment.gpu in captured
            or (segment.pool is not None and pool_users[segment.gpu, segment.pool])
        ]


def release_pool(gpu: int, pool: Pool) -> None:
    if pool_users[gpu, pool] < 1:
        raise RuntimeError("INTERNAL ASSERT FAILED: a pool was released more often than it was used")
    pool_users[gpu, pool] -= 1


def end_allocating_to_pool(gpu: int, pool: Pool) -> None:
    if captures.get(threading.get_ident()) != (gpu, pool):
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    del captures[threading.get_ident()]
