"""Greedy speculative decoding with nothing else: the floor for what a loop in Python can cost."""

from typing import Any

import torch

from transformers import DynamicCache


@torch.no_grad()
def bare_generate(target: Any, draft: Any, prompt: torch.Tensor, new_tokens: int, count: int) -> torch.Tensor:
    """One row, no processors, no end of text."""
    tokens, end = prompt[0].tolist(), prompt.shape[1] + new_tokens
    target_cache, draft_cache = DynamicCache(), DynamicCache()
    target_device, draft_device = target.device, draft.device
    while len(tokens) < end:
        fed = torch.tensor([tokens[draft_cache.get_seq_length() :]], device=draft_device)
        drafted = [fed[:, :0]]
        for _ in range(min(count, end - len(tokens) - 1)):
            fed = draft(fed, cache=draft_cache, logits_to_keep=1).logits.argmax(-1)
            drafted.append(fed)
        proposal, length = torch.cat(drafted, dim=1).to(target_device), len(drafted) - 1

        unseen = torch.tensor([tokens[target_cache.get_seq_length() :]], device=target_device)
        logits = target(torch.cat([unseen, proposal], dim=1), cache=target_cache, logits_to_keep=length + 1).logits
        both = torch.cat([proposal, logits.argmax(-1)], dim=1)[0].tolist()
        accepted = next((i for i in range(length) if both[i] != both[length + i]), length)
        tokens += both[length : length + accepted + 1]
        for cache in (target_cache, draft_cache):
            cache.crop(min(len(tokens) - 1 - cache.get_seq_length(), 0))
    return torch.tensor([tokens], device=prompt.device)
