"""For few tokens, upstream's `batched_mm` copies an expert for each token and choice, up to about 1 ms of copying."""

from bisect import bisect_left
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ..integrations.moe import get_best_experts_implementation
from ..placement.blocks import routed_experts_in


def expert_copies(block: nn.Module, config: Any, tokens: int, model_size: int) -> int:
    """The most bytes of such copies in `block`, in a pass of up to `tokens` tokens."""
    # Upstream sets `is_concatenated` on the experts whose kernel it chooses.
    experts: Any = next((each for each in routed_experts_in(block).values() if hasattr(each, "is_concatenated")), None)
    if experts is None or not hasattr(experts, "down_proj"):
        return 0
    top_k = top_k_of(config)
    size = sum(weight.nbytes for weight in experts.parameters(recurse=False))
    per_token = top_k * size // len(experts.down_proj)
    if torch.cuda.is_available():
        most = bisect_left(range(1, tokens + 1), True, key=lambda count: _is_grouped(experts, count, top_k))
    else:  # as on the fastest GPUs
        most = min((2**30 + size // 3) // per_token, tokens)
    # A short prompt to a toy model would take many times its size, and is not planned for.
    return most * per_token if most == tokens else min(most * per_token, model_size // 5)


def top_k_of(config: Any) -> int:
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 2


def _is_grouped(experts: Any, tokens: int, top_k: int) -> bool:
    """Asks upstream about these experts on this machine's GPU."""
    weight = experts.gate_up_proj if experts.has_gate else experts.up_proj
    on_gpu = SimpleNamespace(
        device=torch.device("cuda", 0), dtype=weight.dtype, shape=weight.shape, numel=weight.numel, requires_grad=False
    )
    like = SimpleNamespace(has_gate=True, gate_up_proj=on_gpu, down_proj=experts.down_proj)
    choices = torch.empty(tokens, top_k, device="meta")
    return get_best_experts_implementation(like, choices, choices) == "grouped_mm"
