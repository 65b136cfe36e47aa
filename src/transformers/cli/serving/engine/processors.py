"""The logits processors that one job has to itself. Each is called once for each token, also with a draft."""

from typing import Any

import torch
from torch import Tensor

from ....generation.logits_process import LogitsProcessor
from ..jobs import Token


def scored(logits: Tensor, ids: Tensor, count: int) -> list[Token]:
    """The tokens `ids`, each with its log probability by its row of `logits`, and with the `count` likeliest."""
    logprobs = logits.float().log_softmax(-1)
    own = logprobs.gather(1, ids.to(logprobs.device)[:, None])[:, 0]
    values, others = logprobs.topk(min(count, logprobs.shape[-1]))
    rows = zip(ids.tolist(), own.tolist(), others.tolist(), values.tolist())
    return [Token(token, logprob, tuple(zip(likeliest, each))) for token, logprob, likeliest, each in rows]


class LogprobRecorder(LogitsProcessor):
    """Keeps the latest logits until their token is known."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._logits: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._logits = scores[:1].clone()
        return scores

    def token(self, token: int) -> Token:
        assert self._logits is not None
        return scored(self._logits, torch.tensor([token], device="cpu"), self._count)[0]


class Penalties(LogitsProcessor):
    """OpenAI's: a token loses `frequency` for each time that it is in the answer, and `presence` once."""

    def __init__(self, prompt_length: int, frequency: float, presence: float) -> None:
        self._prompt_length = prompt_length
        self._frequency = frequency
        self._presence = presence

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        answer = input_ids[:, self._prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, answer, torch.ones_like(answer, dtype=scores.dtype))
        return scores - self._frequency * counts - self._presence * (counts > 0)


class GrammarMask(LogitsProcessor):
    """Rules out each token with which the answer could not match the grammar."""

    def __init__(self, vocabulary: Any, grammar: str, prompt_length: int) -> None:
        """`vocabulary` is llguidance's tokenizer."""
        from llguidance import LLMatcher

        self._matcher = LLMatcher(vocabulary, grammar, log_level=0)
        self._consumed = prompt_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._matcher.consume_tokens(input_ids[0, self._consumed :].tolist())
        self._consumed = input_ids.shape[1]
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        if self._matcher.is_error():
            raise ValueError(f"The schema cannot be enforced: {self._matcher.get_error():.500}")
        scores = scores.masked_fill(allowed[: scores.shape[-1]].to(scores.device) == 0, -torch.inf)
        if scores.isneginf().all():
            raise ValueError("The schema cannot be enforced: `generation_config` rules out each token that it allows.")
        return scores
