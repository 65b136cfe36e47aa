"""Multiplies each routed token by its expert's matrix, with only a few experts unpacked at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .layout import Format, Projection


# So many values are unpacked at a time, or one expert's if that has more.
MAX_UNPACKED_VALUES = 2**25


@dataclass(frozen=True)
class PackedStack:
    """A projection with its tensors."""

    projection: Projection
    format: Format
    tensors: Mapping[str, Tensor]

    @property
    def experts_at_a_time(self) -> int:
        return max(1, MAX_UNPACKED_VALUES // (self.projection.outputs * self.projection.inputs))

    def matrices(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """(ids, outputs, inputs). Of an offloaded tensor, the safety net fetches just these rows."""
        rows = {suffix: tensor[ids] for suffix, tensor in self.tensors.items()}
        return self.format.unpack(rows, self.projection, dtype)

    def matrices_without_net(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The same outside of a module's call, as in a backward pass."""
        rows = {suffix: tensor[ids.to(tensor.device)].to(ids.device) for suffix, tensor in self.tensors.items()}
        return self.format.unpack(rows, self.projection, dtype)


@dataclass(frozen=True)
class Groups:
    """Runs of consecutive rows of the states, each of which goes to one expert."""

    expert_ids: Tensor
    # None if each is one row. The shapes then do not depend on the routing.
    sizes: list[int] | None = None


def product(states: Tensor, stack: PackedStack, groups: Groups) -> Tensor:
    """From (rows, inputs) to (rows, outputs)."""
    dtype = stack.format.compute_dtype or states.dtype
    return _Product.apply(states.to(dtype), stack, groups).to(states.dtype)


class _Product(torch.autograd.Function):
    """It unpacks again in the backward pass. Autograd would keep every unpacked matrix until then."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, stack: PackedStack, groups: Groups) -> Tensor:
        ctx.stack = stack
        ctx.groups = groups
        return _multiply(states, groups, stack.experts_at_a_time, lambda ids: stack.matrices(ids, states.dtype).mT)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        def matrices_of(ids: Tensor) -> Tensor:
            return ctx.stack.matrices_without_net(ids, gradient.dtype)

        return _multiply(gradient, ctx.groups, ctx.stack.experts_at_a_time, matrices_of), None, None


def _multiply(states: Tensor, groups: Groups, at_a_time: int, matrices_of: Callable[[Tensor], Tensor]) -> Tensor:
    results = []
    if groups.sizes is None:
        for rows, ids in zip(states.split(at_a_time), groups.expert_ids.split(at_a_time)):
            results.append(torch.bmm(rows.unsqueeze(1), matrices_of(ids)).squeeze(1))
    else:
        runs = states.split(groups.sizes)
        for start in range(0, len(runs), at_a_time):
            chosen = slice(start, start + at_a_time)
            results += [rows @ matrix for rows, matrix in zip(runs[chosen], matrices_of(groups.expert_ids[chosen]))]
    return torch.cat(results)
