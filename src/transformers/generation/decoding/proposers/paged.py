"""A draft model under continuous batching, where requests join and leave between rounds. It drafts greedily."""

import sys
from time import perf_counter
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..capabilities.positions import position_limits
from ..rules.acceptance import common_prefix_length
from ..types import Proposal, Quota, Request
from .base import DraftModelProposer
from .paged_runner import MAX_PASS_TOKENS, PagedRunner, Pages


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel


class PagedProposer(DraftModelProposer):
    def __init__(self, model: "PreTrainedModel", runner: PagedRunner, vocab_size: int) -> None:
        """`vocab_size` is the target's."""
        super().__init__(model.device)
        self.runner = runner
        self._vocab_size = vocab_size
        self._last_own_id = model.config.get_text_config().vocab_size - 1
        self._max_length = min(position_limits(model.config), default=sys.maxsize)
        self._requests: list[Request] = []
        self._pages: dict[Request, Pages] = {}
        # For each request with pages: its text as far as the model has read it, in ids that the model has
        self._texts: dict[Request, list[int]] = {}

    @property
    def unread_tokens(self) -> int:
        """Those that it must read before it can draft, beyond the last of each request."""
        return sum(max(request.length - len(self._texts.get(request, ())) - 1, 0) for request in self._requests)

    def begin(self, requests: list[Request]) -> None:
        for request in self._pages.keys() - requests:
            self._close(request)
        self._requests = requests

    def pass_over(self, tokens: Tensor) -> None:
        """It reads what was kept when it next drafts."""

    def propose(self, quota: Quota, room: int) -> Proposal:
        return self.propose_around(quota, room, known=[[] for _ in self._requests])

    def propose_around(self, quota: Quota, room: int, known: list[list[int]]) -> Proposal:
        start = perf_counter()
        count = min(quota.model_tokens, room)
        drafts = {request: tokens[:count] for request, tokens in zip(self._requests, known)}
        # A request that lookup serves in full needs no step.
        ready = self._get_ready([request for request, tokens in drafts.items() if len(tokens) < count], count)

        feeds = {request: self._texts[request][len(self._pages[request].tokens) :] for request in ready}
        steps = count if ready else 0
        for position in range(steps):
            chosen = self.runner.step([(self._pages[request], feeds[request]) for request in ready])
            for request, token in zip(ready, chosen):
                if position == 0:
                    self.runner.share(self._pages[request])
                if position == len(drafts[request]):
                    drafts[request].append(min(token, self._vocab_size - 1))
                feeds[request] = self._own([drafts[request][position]])

        self.clock.add(steps, perf_counter() - start)
        rows = [tokens + [0] * (count - len(tokens)) for tokens in drafts.values()]
        tokens = torch.tensor(rows, dtype=torch.long, device="cpu")
        return Proposal(tokens, counts=[len(tokens) for tokens in drafts.values()])

    def _get_ready(self, requests: list[Request], count: int) -> list[Request]:
        """Those that have room for `count` drafted tokens. One pass can then take all that they still lack."""
        ready = []
        capacity = self.runner.capacity
        for request in requests:
            length = request.length + count
            if length > min(capacity, self._max_length):
                self._close(request)
                continue
            pages = self._follow(request)
            if not self.runner.reserve(pages, length - len(pages.tokens)):
                self._close(request)
                continue
            while request.length - len(pages.tokens) > MAX_PASS_TOKENS // len(requests):
                self.runner.step([(pages, self._texts[request][len(pages.tokens) : -1][:MAX_PASS_TOKENS])])
                self.runner.share(pages)
            capacity -= length
            ready.append(request)
        return ready

    def _follow(self, request: Request) -> Pages:
        """Brings its text up to date, and takes back the drafted tokens that were rejected."""
        if request not in self._pages:
            self._texts[request] = self._own(request.prompt.tolist() + request.new_tokens)
            self._pages[request] = self.runner.open(self._texts[request])
        text = self._texts[request]
        pages = self._pages[request]
        final = min(len(text), len(pages.tokens))
        text += self._own(request.new_tokens[len(text) - len(request.prompt) :])
        kept = final + common_prefix_length(pages.tokens[final:], text[final:])
        self.runner.rewind(pages, min(kept, len(text) - 1))
        return pages

    def _close(self, request: Request) -> None:
        if request in self._pages:
            self.runner.close(self._pages.pop(request))
            del self._texts[request]

    def _own(self, tokens: list[int]) -> list[int]:
        """Its embeddings may be padded less far than the target's."""
        return [min(token, self._last_own_id) for token in tokens]
