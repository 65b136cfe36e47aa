"""The acceptance rule: which drafted tokens are accepted, and which token follows them."""

from collections.abc import Container

import torch
from torch import Tensor

from ...devices import sent
from ..types import Choice, Proposal


def own_noise(device: torch.device, seed_device: torch.device) -> torch.Generator:
    """A source of random numbers on `device`, which follows the seed and repeats no other source."""
    seed = int(torch.randint(2**62, (), device=seed_device))
    return torch.Generator(device).manual_seed(seed)


def draw_the_same_noise(first: torch.device, second: torch.device) -> bool:
    """A seed is given to all GPUs alike. Tokens that are drafted and accepted by one noise are biased."""
    return first.type == second.type != "cpu" and first != second


def common_prefix_length(first: list[int], second: list[int]) -> int:
    for position, (one, other) in enumerate(zip(first, second)):
        if one != other:
            return position
    return min(len(first), len(second))


def until_eos(tokens: list[int], eos_tokens: Container[int]) -> list[int]:
    """`tokens` up to and with the first end-of-sequence token."""
    for position, token in enumerate(tokens):
        if token in eos_tokens:
            return tokens[: position + 1]
    return tokens


def up_to_first_rejection(drafted: list[int], chosen: list[int]) -> Choice:
    """`chosen` are the target's own tokens for the same positions."""
    accepted = common_prefix_length(drafted, chosen)
    return Choice(drafted, chosen[: accepted + 1])


def compare(
    scores: Tensor, proposal: Proposal, do_sample: bool, target_weight: float | None, noise: torch.Generator | None
) -> list[Choice]:
    """
    For greedy decoding, or a draft with no chance in it: the target chooses, and a drafted token that equals its
    choice is accepted.

    Args:
        scores: The target's, for the positions of `proposal` and maybe one more.
        target_weight: The call's `assistant_ensemble_weight`.
    """
    width = proposal.width
    if do_sample:
        probabilities = scores.softmax(-1).flatten(0, 1)
        chosen = torch.multinomial(probabilities, 1, generator=noise).view(scores.shape[:2])
    else:
        chosen = scores.argmax(-1)
        if target_weight is not None and proposal.scores is not None:
            q = proposal.scores.to(scores.device).softmax(-1)
            chosen[:, :width] = q.lerp(scores[:, :width].softmax(-1), target_weight).argmax(-1)

    # Both come to the host in one read.
    both = torch.cat([sent(proposal.tokens, chosen.device), chosen], dim=1) if width else chosen
    return [up_to_first_rejection(row[:width], row[width:]) for row in both.tolist()]


def sample(
    scores: Tensor, proposal: Proposal, target_weight: float | None, noise: torch.Generator | None
) -> list[Choice]:
    """
    Speculative sampling (https://huggingface.co/papers/2211.17192), for the target's distribution p, the draft's q.

    A drafted token x is accepted with probability min(1, p(x) / q(x)). In place of the first that is not, one is drawn
    from max(0, p - q). So of q, only the drafted tokens' values and one row need to leave the draft's device.
    """
    assert proposal.scores is not None
    width = proposal.width
    p = scores.softmax(-1)
    q = proposal.scores.softmax(-1)
    tokens = sent(proposal.tokens, p.device)
    q_of_tokens = q.gather(2, sent(proposal.tokens, q.device)[..., None])
    ratio = p[:, :width].gather(2, tokens[..., None]) / sent(q_of_tokens, p.device)
    if target_weight is not None:
        ratio = 1 - target_weight + target_weight * ratio
    is_accepted = torch.empty_like(ratio).uniform_(generator=noise) < ratio

    choices = []
    next_distributions = {}
    for index, row in enumerate(torch.cat([tokens, is_accepted[..., 0]], dim=1).tolist()):
        drafted = row[:width]
        accepted = common_prefix_length(row[width:], [True] * width)
        choices.append(Choice(drafted, drafted[:accepted]))
        if accepted < width:
            next_distributions[index] = _residual(p[index, accepted], sent(q[index, accepted], p.device))
        elif accepted < p.shape[1]:
            next_distributions[index] = p[index, accepted]

    if next_distributions:
        drawn = torch.multinomial(torch.stack(list(next_distributions.values())), 1, generator=noise)
        for index, token in zip(next_distributions, drawn.tolist()):
            choices[index].tokens.extend(token)
    return choices


def _residual(p: Tensor, q: Tensor) -> Tensor:
    residual = (p - q).clamp(min=0)
    return torch.where(residual.sum() > 0, residual, p)  # nothing is left when p and q differ by rounding alone
