"""A draft model that shares the target's tokenizer, or the target's own first layers."""

import torch
from torch import Tensor

from ....utils import ModelOutput
from ...devices import sent
from ..types import NO_TOKEN, Proposal, Quota, Verdict
from .base import DraftModelProposer
from .draft import Draft


class ModelProposer(DraftModelProposer):
    def __init__(self, draft: Draft, is_timed: bool) -> None:
        """If it `is_timed`, its clock waits for its device."""
        super().__init__(draft.device, draft.clock)
        self._draft = draft
        self._is_timed = is_timed

    def propose(self, quota: Quota, room: int) -> Proposal:
        return self.propose_around(quota, room, known=[])

    def propose_around(self, quota: Quota, room: int, known: list[list[int]]) -> Proposal:
        count = min(quota.model_tokens, room)
        # A single row's lookup was weighed against the model, and lost.
        table = None
        if count and len(known) > 1 and any(known):
            rows = [(tokens + [NO_TOKEN] * count)[:count] for tokens in known]
            table = sent(torch.tensor(rows, device="cpu"), self.device)
        return self._draft.propose(count, quota.min_confidence, known=table, waits=self._is_timed)

    def pass_over(self, tokens: Tensor) -> None:
        self._draft.pass_over(tokens)

    def accept(self, verdict: Verdict, outputs: ModelOutput) -> None:
        self._draft.keep(verdict.lengths, verdict.last_tokens)

    def idle(self) -> None:
        self._draft.propose(0)

    def end(self, text: Tensor) -> None:
        self._draft.close(text)
