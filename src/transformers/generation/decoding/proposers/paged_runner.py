"""A draft model on a paged cache of its own, which steps any set of requests together."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from ....placement import cpu_linear
from ....utils.generic import is_flash_attention_requested
from ...configuration_utils import ContinuousBatchingConfig
from ...continuous_batching.cache import group_layers_by_attn_type, hook_cached_tensor_meta
from ...continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessorList
from ...continuous_batching.initialization import resolve_continuous_batching_config
from ...continuous_batching.input_outputs import ContinuousBatchingIOs
from ...continuous_batching.model_runner import ModelRunner
from ...continuous_batching.requests import FutureRequestState, RequestState
from ...continuous_batching.split_cache import build_cache, free_bytes
from ...logits_process import LogitsProcessorList
from ..runners.ring import widen_ring


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel

PAGE_SIZE = 16
MAX_PASS_TOKENS = 256
# The cache holds so many tokens, but takes no more than this share of a device's free memory.
MAX_CACHED_TOKENS = 16384
MEMORY_SHARE = 0.1


def obstacle_to_paging(model: "PreTrainedModel") -> str | None:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    if config._attn_implementation not in ("sdpa", "paged|eager") and not is_flash_attention_requested(config):
        return f"its attention is {config._attn_implementation!r}"
    try:
        layers = sum(map(len, group_layers_by_attn_type(config).values()))
        paged_layers = len(hook_cached_tensor_meta(model, num_tokens=2))
    except (AttributeError, TypeError, ValueError) as error:
        return f"it takes no paged cache ({error})"
    return None if paged_layers == layers else "not all of its layers take a paged cache"


@dataclass
class Pages:
    """One request's part of the cache."""

    state: RequestState
    # Those whose keys are in the cache
    tokens: list[int] = field(default_factory=list)
    # How many of its pages other requests can find
    shared: int = 0


class PagedRunner:
    """Pages are found again by their tokens, as the target's are. So forks and preempted requests need no care."""

    def __init__(self, model: "PreTrainedModel", most_tokens: int | None, longest_draft: int) -> None:
        """`most_tokens` are those that the target's cache holds, if that is known."""
        self.has_half_weights = cpu_linear.obstacle_to_half_weights(model) is None
        self._model = cpu_linear.view_with_half_weights(model) if self.has_half_weights else model
        self._requests = 0
        config = model.config.get_text_config()
        shapes = hook_cached_tensor_meta(model, num_tokens=1)

        tokens = min(most_tokens or MAX_CACHED_TOKENS, MAX_CACHED_TOKENS, _affordable_tokens(shapes))
        asked = ContinuousBatchingConfig(
            page_size=PAGE_SIZE,
            num_blocks=tokens // PAGE_SIZE + 1,
            max_batch_tokens=MAX_PASS_TOKENS,
            max_blocks_per_request=0,
            use_cuda_graph=False,
            use_async_batching=False,
        )
        batching = resolve_continuous_batching_config(config, asked, None, model.device)
        placed = {"config": config, "continuous_batching_config": batching, "device": model.device}
        self._cache = build_cache(model, shapes, dtype=model.dtype, **placed)
        widen_ring(self._cache, longest_draft)
        self._no_processors = ContinuousBatchingLogitsProcessorList(LogitsProcessorList())
        self._io = ContinuousBatchingIOs(
            cache=self._cache, model_dtype=model.dtype, logit_processor=self._no_processors, **placed
        )
        self._runner = ModelRunner(
            self._no_processors, batching, self._io, self._cache, do_sample=False, return_logprobs=False
        )

    @property
    def capacity(self) -> int:
        """The most tokens that the requests of one pass can have together."""
        return self._cache.max_tokens_read

    def open(self, text: list[int]) -> Pages:
        """With all of the start of `text` that the cache still has."""
        self._requests += 1
        state = RequestState(request_id=str(self._requests), initial_tokens=[])
        found = self._cache.search_prefix_match(state.request_id, text)
        state.position_offset = found
        return Pages(state, text[:found], found // PAGE_SIZE)

    def close(self, pages: Pages) -> None:
        self._cache.free_blocks(pages.state.request_id)

    def reserve(self, pages: Pages, count: int) -> bool:
        """Makes room for so many more tokens, if it can."""
        if not self._cache.can_store_request_tokens(pages.state, count, dry_run=True):
            self._cache.evict_cached_blocks()
            self._cache.pool.try_to_free_sectors()
        return self._cache.can_store_request_tokens(pages.state, count)

    def rewind(self, pages: Pages, length: int) -> None:
        del pages.tokens[length:]
        pages.state.position_offset = length

    def share(self, pages: Pages) -> None:
        """Lets other requests find its full pages. All of its tokens must be final."""
        full = len(pages.tokens) // PAGE_SIZE
        if self._cache.use_prefix_sharing and full > pages.shared:
            pages.state.initial_tokens = pages.tokens
            counts = dict.fromkeys(self._cache.cache_allocators, full - pages.shared)
            self._cache.mark_complete_blocks(pages.state, counts)
            pages.shared = full

    @torch.no_grad()
    def step(self, feeds: list[tuple[Pages, list[int]]]) -> list[int]:
        """Feeds each request its tokens in one pass, and returns the likeliest next token of each."""
        held = sum(len(pages.tokens) for pages, _ in feeds)
        batch = []
        for pages, tokens in feeds:
            pages.state.tokens_to_process = tokens
            pages.tokens += tokens
            batch.append(FutureRequestState(pages.state, True, {}, len(tokens)))
        fed = sum(request.query_length for request in batch)
        self._io.prepare_batch_tensors(batch, self._no_processors, False, fed, held, use_padding=False)
        self._runner.compute_batch(self._model, self._io.get_model_kwargs())
        self._io.retrieve_device_outputs()
        return self._io.prepare_batch_update()[1]


def _affordable_tokens(shapes: dict[int, list[tuple[torch.Size, torch.dtype, torch.device]]]) -> int:
    """`shapes` are those of one token's keys and values, by layer."""
    tensors = [tensor for layer in shapes.values() for tensor in layer]
    bytes_per_token = sum(shape.numel() * dtype.itemsize for shape, dtype, _ in tensors)
    bytes_per_token += MAX_PASS_TOKENS * torch.float32.itemsize  # its column of the mask
    room = min(free_bytes(device) for device in {device for _, _, device in tensors})
    return int(MEMORY_SHARE * room / bytes_per_token)
