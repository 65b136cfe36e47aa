"""What passes between the server's process and a model's."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Job:
    """One choice of a request."""

    # The processor's outputs: lists under continuous batching, and otherwise tensors of one row
    inputs: dict[str, Any]
    # Arguments of `generate()`
    settings: dict[str, Any]
    seed: int | None = None
    stops: tuple[str, ...] = ()
    # In llguidance's format
    grammar: str | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    # How many of the likeliest tokens to report beside each chosen one. None asks for no log probabilities.
    top_logprobs: int | None = None
    scores_prompt: bool = False

    @cached_property
    def prompt(self) -> list[int]:
        ids = self.inputs["input_ids"]
        return ids if isinstance(ids, list) else ids[0].tolist()

    @property
    def eos_tokens(self) -> list[int]:
        eos = self.settings.get("eos_token_id")
        return [] if eos is None else [eos] if isinstance(eos, int) else list(eos)

    @property
    def reads_logits(self) -> bool:
        """Whether it needs a logits processor of its own."""
        has_penalty = self.frequency_penalty or self.presence_penalty
        return bool(self.grammar or self.logit_bias or has_penalty) or self.top_logprobs is not None


class Token(NamedTuple):
    id: int
    # By the model's own distribution, before any bias, penalty, grammar or temperature
    logprob: float | None = None
    likeliest: tuple[tuple[int, float], ...] = ()


class DraftCounts(NamedTuple):
    accepted: int = 0
    rejected: int = 0


@dataclass
class Answer:
    tokens: list[Token]
    # Whether it ran out of tokens before it came to an end
    is_cut: bool
    cached_tokens: int = 0
    # None on a server with no draft
    draft: DraftCounts | None = None
    scored_prompt: list[Token] = field(default_factory=list)

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]
