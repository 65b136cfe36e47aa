"""Lets the sliding layers of a paged cache take drafted tokens back."""

from ...continuous_batching.cache import PagedAttentionCache
from ...continuous_batching.cache_allocators import SLIDING_ATTENTION


def widen_ring(cache: PagedAttentionCache, longest_draft: int) -> None:
    """In a ring of only the window's size, a rejected token would overwrite a key that is still read."""
    ring = cache.cache_allocators.get(SLIDING_ATTENTION)
    if ring is None:
        return
    ring.ring_size = ring.sliding_window + longest_draft
    if cache.read_cache_limit is not None:
        cache.read_cache_limit = ring.ring_size
    cache.max_single_request_tokens = cache._infer_max_single_request_tokens()
