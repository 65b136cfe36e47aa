"""A draft model that steps on its own device, with its own cache and processors."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...devices import sent
from ...logits_process import LogitsProcessorList
from .. import ranks
from ..capabilities.positions import position_limits
from ..runners.runner import Runner
from ..runners.token_buffer import shared_length
from ..types import NO_TOKEN, Clock, Proposal
from .draft_runners import DraftRunners


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel

# After a round a draft lacks one token or two. It catches up on more without a graph, as their number seldom repeats.
LONGEST_REPLAYED_STEP = 2


@dataclass(frozen=True)
class Choosing:
    """How a draft gets from its logits to a token."""

    processors: LogitsProcessorList
    # The width of its scores: the target's vocabulary, if the two share a tokenizer
    vocab_size: int
    eos_tokens: frozenset[int]
    do_sample: bool
    # Whether a proposal has the scores
    keeps_scores: bool
    # None for the default one of its device
    noise: torch.Generator | None


class Draft:
    def __init__(self, model: "PreTrainedModel", runners: DraftRunners, choosing: Choosing) -> None:
        self.device = model.device
        self.clock = Clock()
        self._model = model
        self._runners = runners
        self._choosing = choosing
        self._runner: Runner = runners.first()
        self._own_vocab_size = model.config.get_text_config(decoder=True).vocab_size
        self._max_length = min(position_limits(model.config), default=sys.maxsize)
        self._is_sharded = ranks.is_sharded(model)
        self._no_tokens = self._runner.ids[:, :0].long()

    def propose(
        self,
        count: int,
        min_confidence: float = 0.0,
        *,
        known: Tensor | None = None,
        is_abandoned: Callable[[], bool] | None = None,
        waits: bool = False,
    ) -> Proposal:
        """
        Drafts up to `count` tokens.

        Args:
            min_confidence: It stops once each row has had a token that it finds less likely.
            known: `[rows, count]` tokens that it takes in place of its own, with NO_TOKEN where there is none.
            is_abandoned: It is asked before each step.
            waits: Whether to return only when the device has finished, so that `clock` shows the true cost.
        """
        start = perf_counter()
        tokens = []
        all_scores = []
        confidences: list[float] = []
        confident_rows = set(range(len(self._no_tokens)))
        for position in range(min(count, self._room())):
            if not confident_rows or (is_abandoned is not None and is_abandoned()):
                break
            token, scores = self._choose(self._next_logits(), needs_scores=bool(min_confidence))
            if known is not None:
                token, scores = _with_known_tokens(known[:, position, None], token, scores)
            tokens.append(token)
            self._runner.append(token if self._choosing.vocab_size <= self._own_vocab_size else self._own(token))
            if scores is not None and self._choosing.keeps_scores:
                all_scores.append(scores)
            if scores is not None and min_confidence:
                confidence, doubting_rows = self._read_confidences(token, scores, min_confidence)
                confidences.append(confidence)
                confident_rows -= doubting_rows

        self._step_while_other_ranks_do()
        if waits and tokens and not min_confidence:
            tokens[-1].tolist()
        self.clock.add(len(tokens), perf_counter() - start)
        return Proposal(
            tokens=torch.cat(tokens, dim=1) if tokens else self._no_tokens,
            scores=torch.stack(all_scores, dim=1) if all_scores else None,
            confidences=confidences,
            is_confident=bool(confident_rows),
        )

    def pass_over(self, tokens: Tensor) -> None:
        """Takes `tokens` as if it had drafted them. It reads those that are kept when it next drafts."""
        # Rows can get different lengths only after the prefill.
        if len(tokens) > 1 and not self._runner.is_prefilled and self._room():
            self._next_logits()
        self._step_while_other_ranks_do()
        self._runner.append(self._own(tokens))

    def keep(self, lengths: list[int], last_tokens: list[int]) -> None:
        """As `Runner.keep`."""
        self._runner.keep(lengths, [min(token, self._own_vocab_size - 1) for token in last_tokens])

    def follow(self, ids: Tensor) -> None:
        """Continues from any ids. With another tokenizer, new text can change how earlier text is split."""
        ids = self._own(ids)
        shared = shared_length(self._runner.ids, ids[:, :-1])
        would_be_empty = self._runner.is_prefilled and not shared + self._runner.inputs.offset
        if shared < self._runner.floor or would_be_empty:
            self._runner = self._runners.restarted()
            shared = 0
        self._runner.rewind(shared)
        self._runner.append(ids[:, shared:])

    def seed(self, seed: int) -> None:
        if self._choosing.noise is not None:
            self._choosing.noise.manual_seed(seed)

    def close(self, text: Tensor) -> None:
        """Leaves only tokens of `text` in the user's cache, so that the next turn can go on from it."""
        self._runners.close(self._runner, lambda: self._own(text[:, :-1]))

    def _room(self) -> int:
        """How many tokens it has positions for. With no text at all it can draft none."""
        length = self._runner.length + self._runner.inputs.offset
        return max(self._max_length - length + 1, 0) if length else 0

    def _next_logits(self) -> Tensor:
        """Feeds the tokens that the cache lacks, and returns the logits of the last: `[rows, 1, vocab]`."""
        runner = self._runner
        if not runner.is_prefilled and runner.prefills_alone:
            self._feed_the_prompt_alone()
        unseen = runner.length - runner.seen
        is_single_step = unseen == 1 and runner.is_prefilled
        cache = runner.cache
        self._any_rank_steps(this_one=True)
        logits = runner.step(1, may_compile=is_single_step, may_replay=unseen <= LONGEST_REPLAYED_STEP).logits
        if not is_single_step or runner.cache is not cache:
            # Only single steps are ever taken back, so a long block need not be recorded.
            runner.record_past(2)
            logits = logits if logits.shape[1] == 1 else logits[:, -1:]
        return logits if logits.device == self.device else logits.to(self.device)

    def _feed_the_prompt_alone(self) -> None:
        runner = self._runner
        prompt_length = runner.inputs.settled
        if runner.length > prompt_length and prompt_length + runner.inputs.offset > 0:
            later = runner.ids[:, prompt_length:]
            runner.rewind(prompt_length)
            self._next_logits()
            runner.append(later)

    def _choose(self, logits: Tensor, needs_scores: bool) -> tuple[Tensor, Tensor | None]:
        """The token, `[rows, 1]`, and the scores that it was chosen by, unless nothing needs them."""
        choosing = self._choosing
        has_extra_rows = self._own_vocab_size > choosing.vocab_size
        if not (needs_scores or choosing.keeps_scores or choosing.processors or has_extra_rows):
            return logits.argmax(-1), None
        scores = self._scores(logits)
        if choosing.do_sample:
            return scores.softmax(-1).multinomial(1, generator=choosing.noise), scores
        return scores.argmax(-1, keepdim=True), scores

    def _scores(self, logits: Tensor) -> Tensor:
        choosing = self._choosing
        scores = logits[:, 0, : min(choosing.vocab_size, self._own_vocab_size)].float()
        # A draft that overflows must not fail the call, nor draw what its padding or its processors rule out.
        if choosing.keeps_scores:
            scores = scores.nan_to_num(0.0, 0.0, -1e4)
        if scores.shape[1] < choosing.vocab_size:
            scores = pad(scores, (0, choosing.vocab_size - scores.shape[1]), value=-math.inf)
        if choosing.processors:
            scores = choosing.processors(self._runner.ids, scores)
            if choosing.keeps_scores:
                scores = scores.nan_to_num(0.0, 0.0)
        return scores

    def _read_confidences(self, token: Tensor, scores: Tensor, min_confidence: float) -> tuple[float, set[int]]:
        """The first row's confidence in its token, and the rows that should draft no more."""
        # One read for both, as a float holds any token id exactly
        rows = torch.cat([scores.softmax(-1).gather(1, token), token], dim=1).tolist()
        doubting_rows = set()
        for row, (confidence, own_token) in enumerate(rows):
            if confidence < min_confidence or own_token in self._choosing.eos_tokens:
                doubting_rows.add(row)
        return rows[0][0], doubting_rows

    def _any_rank_steps(self, this_one: bool) -> bool:
        """A draft whose weights are sharded has to run as often on every rank."""
        if not self._is_sharded:
            return False
        (are_all_idle,) = ranks.smallest([0 if this_one else 1], [None], self.device)
        return not are_all_idle

    def _step_while_other_ranks_do(self) -> None:
        while self._any_rank_steps(this_one=False):
            inputs = {self._runner.inputs.ids_name: self._no_tokens.new_zeros(len(self._no_tokens), 1)}
            if "encoder_outputs" in self._runner.inputs.kwargs:
                inputs["encoder_outputs"] = self._runner.inputs.kwargs["encoder_outputs"]
            self._model(**inputs, use_cache=False)

    def _own(self, ids: Tensor) -> Tensor:
        return own_ids(self._model, ids)


def own_ids(model: "PreTrainedModel", ids: Tensor) -> Tensor:
    """On a draft's device, and within its embeddings, which may be padded less far than the target's."""
    vocab_size = model.config.get_text_config(decoder=True).vocab_size
    return sent(ids, model.device).clamp(0, vocab_size - 1)


def _with_known_tokens(known: Tensor, token: Tensor, scores: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A known token is drawn from a distribution that has no other."""
    is_known = known != NO_TOKEN
    token = known.where(is_known, token)
    if scores is not None:
        certain = torch.full_like(scores, -math.inf).scatter_(1, token, 0.0)
        scores = certain.where(is_known, scores)
    return token, scores
