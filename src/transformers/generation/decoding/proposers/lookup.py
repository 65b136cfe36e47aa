"""Prompt lookup: where the end of a text has occurred before, it proposes what followed. A model may do the rest."""

import math
from collections.abc import Collection
from itertools import takewhile, zip_longest
from statistics import fmean
from time import perf_counter

import torch
from torch import Tensor

from ....utils import ModelOutput
from ..rules.text_index import MatchRecord, TextIndex
from ..types import Clock, Proposal, Quota, Request, Verdict
from .base import DraftModelProposer, Proposer


# Beside a model, a shorter match is not proposed. Alone, any is.
SHORTEST_MATCH_BESIDE_A_MODEL = 3


class Lookup(Proposer):
    def __init__(
        self,
        lengths: list[int],
        vocab_size: int,
        rows_advance_alone: bool,
        model: DraftModelProposer | None = None,
        placeholders: Collection[int] = (),
    ) -> None:
        """
        Args:
            lengths: Those that a proposal may have, in order.
            rows_advance_alone: If not, a round gains only what all of its rows accept.
            model: It drafts when the schedule prefers that.
            placeholders: Ids that are never proposed, since the target would look for their image or sound.
        """
        super().__init__(torch.device("cpu") if model is None else model.device, model.clock if model else Clock())
        self._lengths = lengths
        self._vocab_size = vocab_size
        self._placeholders = placeholders
        self._rows_advance_alone = rows_advance_alone
        self._model = model
        self._shortest_match = 1 if model is None else SHORTEST_MATCH_BESIDE_A_MODEL
        self._record = MatchRecord()
        self._indexes: dict[Request, TextIndex] = {}
        # How many of a request's new tokens its index has
        self._indexed: dict[Request, int] = {}
        # What the index of each request offers for the next round
        self._found: dict[Request, list[int]] = {}

    def begin(self, requests: list[Request]) -> None:
        start = perf_counter()
        self._indexes = {each: self._indexes.get(each) or TextIndex(_without_padding(each)) for each in requests}
        self._indexed = {each: self._indexed.get(each, 0) for each in requests}
        self._found = {}
        self._read_new_tokens()
        self.clock.add(0, perf_counter() - start)
        if self._model is not None:
            self._model.begin(requests)

    def lookup_chances(self) -> list[float]:
        by_request = [
            self._record.chances(self._indexes[request].match_length, len(found))
            for request, found in self._found.items()
            if request.is_live
        ]
        # A model serves all rows, and takes the tokens of those that have found some.
        if self._model is not None and not all(by_request):
            return []
        combined = fmean if self._rows_advance_alone else math.prod
        chances = [combined(column) for column in zip_longest(*by_request, fillvalue=0.0)]
        return [chance for chance in chances if chance > 0]

    def propose(self, quota: Quota, room: int) -> Proposal:
        found = list(self._found.values())
        if self._model is not None and not quota.lookup_tokens:
            return self._model.propose_around(quota, room, found)

        allowed = min(quota.lookup_tokens, room)
        width = max((length for length in self._lengths if length <= allowed), default=0)
        rows = [tokens[:width] for tokens in found]
        filled = [row + [0] * (width - len(row)) for row in rows]
        tokens = torch.tensor(filled, dtype=torch.long, device="cpu")
        if self._model is not None:
            self._model.pass_over(tokens)
        return Proposal(tokens, counts=[len(row) for row in rows])

    def accept(self, verdict: Verdict, outputs: ModelOutput) -> None:
        self._read_new_tokens()
        if self._model is not None:
            self._model.accept(verdict, outputs)

    def idle(self) -> None:
        if self._model is not None:
            self._model.idle()

    def end(self, text: Tensor) -> None:
        if self._model is not None:
            self._model.end(text)

    def _read_new_tokens(self) -> None:
        for request, index in self._indexes.items():
            for token in request.new_tokens[self._indexed[request] :] if request.is_live else ():
                self._record.note(index.match_length, went_on=index.continuation(1) == [token])
                index.append(token)
            self._indexed[request] = len(request.new_tokens)
            self._look_up(request)

    def _look_up(self, request: Request) -> None:
        index = self._indexes[request]
        is_match = request.is_live and index.match_length >= self._shortest_match
        tokens = index.continuation(self._lengths[-1]) if is_match else []
        self._found[request] = list(takewhile(self._is_text, tokens))

    def _is_text(self, token: int) -> bool:
        """A prompt may have ids that no model writes."""
        return 0 <= token < self._vocab_size and token not in self._placeholders


def _without_padding(request: Request) -> list[int]:
    if request.prompt_mask is None:
        return request.prompt.tolist()
    tokens, mask = torch.stack([request.prompt, request.prompt_mask.to(request.prompt)]).tolist()
    return [token for token, is_attended in zip(tokens, mask) if is_attended]
