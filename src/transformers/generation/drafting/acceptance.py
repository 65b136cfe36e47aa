"""The acceptance rule: which drafted tokens stand, and which token follows them."""

from operator import eq
from typing import NamedTuple

import torch

from .draft import Proposal


class Verdict(NamedTuple):
    """For one row."""

    drafted: list[int]
    # The accepted tokens, then the target's own token at the first position without one.
    tokens: list[int]

    def drafted_at(self, position: int) -> int | None:
        return self.drafted[position] if position < len(self.drafted) else None


def accept(
    scores: torch.Tensor, proposal: Proposal, do_sample: bool, ensemble_weight: float | None = None
) -> list[Verdict]:
    """The target's `scores`, `[batch, positions, vocab]`, cover `proposal` and may have one more position."""
    if do_sample and proposal.scores is not None and len(proposal):
        return _accept_samples(scores.softmax(-1), proposal, proposal.scores.softmax(-1), ensemble_weight)

    count = len(proposal)
    if do_sample:  # against a draft without chance in it, to draw and compare keeps the distribution
        chosen = torch.multinomial(scores.softmax(-1).flatten(0, 1), 1).view(scores.shape[:2])
    else:
        chosen = scores.argmax(-1)
        if ensemble_weight is not None and proposal.scores is not None:
            q = proposal.scores.to(scores.device).softmax(-1)
            chosen[:, :count] = q.lerp(scores[:, :count].softmax(-1), ensemble_weight).argmax(-1)
    rows = torch.cat([proposal.tokens.to(chosen.device), chosen], dim=1).tolist()
    pairs = [(row[:count], row[count:]) for row in rows]
    return [Verdict(drafted, own[: _leading(list(map(eq, drafted, own))) + 1]) for drafted, own in pairs]


def _accept_samples(
    p: torch.Tensor, proposal: Proposal, q: torch.Tensor, ensemble_weight: float | None
) -> list[Verdict]:
    """
    Speculative sampling (https://huggingface.co/papers/2211.17192), for the target's distribution p, the draft's q.

    A drafted token x stands with probability min(1, p(x) / q(x)). In place of the first that does not, one is drawn
    from max(0, p - q). So of q, only the drafted tokens' values and one row need to leave the draft's device.
    """
    count = len(proposal)
    tokens = proposal.tokens.to(p.device)
    q_drafted = q.gather(2, proposal.tokens[..., None].to(q.device)).to(p.device)
    ratio = p[:, :count].gather(2, tokens[..., None]) / q_drafted
    if ensemble_weight is not None:
        ratio = 1 - ensemble_weight + ensemble_weight * ratio
    rows = torch.cat([tokens, (torch.rand_like(ratio) < ratio)[..., 0]], dim=1).tolist()
    accepted = [row[: _leading(row[count:])] for row in rows]

    distributions = {}
    for row, position in enumerate(map(len, accepted)):
        if position < count:
            distributions[row] = _residual(p[row, position], q[row, position].to(p.device))
        elif position < p.shape[1]:
            distributions[row] = p[row, position]
    if distributions:
        for row, drawn in zip(distributions, torch.multinomial(torch.stack([*distributions.values()]), 1).tolist()):
            accepted[row] += drawn
    return [Verdict(row[:count], tokens) for row, tokens in zip(rows, accepted)]


def _residual(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    residual = (p - q).clamp(min=0)
    # Nothing is left when p and q differ by rounding alone.
    return torch.where(residual.sum() > 0, residual, p)


def _leading(flags: list) -> int:
    return next((position for position, flag in enumerate(flags) if not flag), len(flags))
