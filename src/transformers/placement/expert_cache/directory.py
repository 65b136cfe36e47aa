"""Which expert each slot of a layer holds. All shapes are fixed and nothing waits, so a graph can hold it."""

from typing import NamedTuple

import torch
from torch import Tensor


# What is left of an expert's past uses after each pass
DECAY = 0.95
ABSENT = -1


class Moves(NamedTuple):
    experts: Tensor  # ABSENT where a slot keeps what it has
    slots: Tensor
    # How many experts the pass needs, and how many of those had no slot
    needed_and_missed: Tensor


class Directory:
    """
    An id of `experts` or more stands for no expert, as upstream's does. Its slot is `slots`, for the same reason.
    """

    def __init__(self, experts: int, slots: int, device: torch.device) -> None:
        self.experts = experts
        self.slots = slots
        self.device = device
        self.expert_in = torch.full((slots,), experts, device=device)
        self._is_expert = torch.arange(experts + 1, device=device) < experts
        # An empty slot goes before any other.
        self._uses = torch.zeros(experts + 1, dtype=torch.float32, device=device)
        self._uses.masked_fill_(~self._is_expert, -torch.inf)

    def clear(self) -> None:
        self.expert_in.fill_(self.experts)

    def admit(self, ids: Tensor, may_evict: bool = True) -> Moves:
        """
        Gives the experts of one pass the least used slots, and returns those that must be fetched, each once.

        A pass that needs more experts than there are slots takes only empty ones, for its most used experts.
        """
        ids = ids.flatten().clamp(max=self.experts)
        tokens = torch.zeros_like(self._is_expert, dtype=ids.dtype).scatter_add_(0, ids, torch.ones_like(ids))
        tokens *= self._is_expert
        is_needed = tokens > 0
        self._uses.mul_(DECAY).add_(is_needed)

        most = min(self.slots, len(ids))
        tokens_of_newcomers, newcomers = tokens.index_fill(0, self.expert_in, 0).sort(descending=True, stable=True)
        uses_of_slots, slots = self._uses.masked_fill(is_needed, torch.inf)[self.expert_in].sort(stable=True)
        slots = slots[:most]
        may_take = uses_of_slots[:most] == -torch.inf
        is_missed = tokens_of_newcomers > 0
        needed_and_missed = torch.stack([is_needed, is_missed]).sum(dim=1)
        if may_evict:
            may_take |= needed_and_missed[0] <= self.slots
        is_moving = may_take & is_missed[:most]

        self.expert_in.scatter_(0, slots, newcomers[:most].where(is_moving, self.expert_in[slots]))
        return Moves(newcomers[:most].masked_fill(~is_moving, ABSENT), slots, needed_and_missed)

    def slots_of(self, ids: Tensor) -> Tensor:
        """ABSENT for an expert that has none."""
        table = torch.full_like(self._is_expert, ABSENT, dtype=torch.long)
        table.scatter_(0, self.expert_in, torch.arange(self.slots, device=self.device))
        return table.masked_fill_(~self._is_expert, self.slots)[ids.clamp(max=self.experts)]
