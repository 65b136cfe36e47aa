"""What every kind of draft does in a call: begin, then propose and accept in each round, then end."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from ....utils import ModelOutput
from ..types import Clock, Proposal, Quota, Request, Verdict


class Proposer(ABC):
    def __init__(self, device: torch.device, clock: Clock | None = None) -> None:
        # Where it draws its samples
        self.device = device
        self.clock = clock or Clock()
        # The time that the target's side has spent in `Proposal.next_token`
        self.seconds_waited_for = 0.0

    def begin(self, requests: list[Request]) -> None:  # noqa: B027
        """
        Before the first round. A proposal has a row for each of these, in this order.

        Under continuous batching it is called before each round in the place of `accept`, as requests come and go.
        """

    def lookup_chances(self) -> list[float]:
        """For each token that it could propose at no cost, the chance that it is accepted."""
        return []

    @abstractmethod
    def propose(self, quota: Quota, room: int) -> Proposal:
        """The target can be fed `room` drafted tokens."""

    def target_overrides(self) -> dict[str, Any]:
        """Arguments of the target's passes, for a draft that reads their outputs."""
        return {}

    def accept(self, verdict: Verdict, outputs: ModelOutput) -> None:  # noqa: B027
        """The requests have their new tokens by now. `outputs` are the target's."""

    def idle(self) -> None:  # noqa: B027
        """In place of a round, on a rank that is done while others still need its shard of the draft."""

    def end(self, text: Tensor) -> None:  # noqa: B027
        """Also after an error. `text` has the final tokens."""


class DraftModelProposer(Proposer):
    """One that lookup can go before."""

    @abstractmethod
    def pass_over(self, tokens: Tensor) -> None:
        """In place of `propose`, in a round whose drafted `tokens` were looked up."""

    def propose_around(self, quota: Quota, room: int, known: list[list[int]]) -> Proposal:
        """As `propose`, in a batch. Each row may start with its `known` tokens, which were looked up."""
        return self.propose(quota, room)


class NoDraft(Proposer):
    def __init__(self, ids: Tensor) -> None:
        super().__init__(ids.device)
        self._nothing = Proposal(ids[:, :0])

    def propose(self, quota: Quota, room: int) -> Proposal:
        return self._nothing
