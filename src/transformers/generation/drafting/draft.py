"""A draft model that steps on its own device, with its own cache and processors."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad

from ..configuration_utils import GenerationConfig
from ..logits_process import LogitsProcessorList
from . import ranks
from .draft_cache import empty_cache, use_static_cache
from .draft_inputs import prompt_inputs
from .stepper import Stepper, position_limits, unwrapped


@dataclass
class Proposal:
    """What a draft hands to the target. It stays on the draft's device, and only what is read of it crosses."""

    tokens: torch.Tensor  # [batch, count]
    scores: torch.Tensor | None = None  # [batch, count, vocab], that the tokens were drawn from
    confidences: list[float] = field(default_factory=list)  # [count], of the first row, if they were checked
    is_confident: bool = True  # whether the draft would have gone on

    def __len__(self) -> int:
        return self.tokens.shape[1]

    def __getitem__(self, positions: slice) -> "Proposal":
        scores = None if self.scores is None else self.scores[:, positions]
        return Proposal(self.tokens[:, positions], scores, self.confidences[positions])

    def joined(self, later: "Proposal") -> "Proposal":
        """Without the scores, as it is for counting."""
        tokens = torch.cat([self.tokens.to(later.tokens.device), later.tokens], dim=1)
        return Proposal(tokens, None, self.confidences + later.confidences)


class Draft:
    def __init__(
        self,
        model: Any,
        input_ids: torch.Tensor,
        inputs_tensor: torch.Tensor | None,
        model_kwargs: dict[str, Any],
        generation_config: GenerationConfig,
        processors: LogitsProcessorList,
        vocab_size: int | None = None,
    ) -> None:
        """`vocab_size` is the width of the scores that the draft proposes from, if not its own."""
        model = unwrapped(model)
        self.model, self.processors, self.device = model, processors, model.device
        self.do_sample = generation_config.do_sample
        self.keeps_scores = self.do_sample or generation_config.assistant_ensemble_weight is not None
        self.own_vocab_size = model.config.get_text_config(decoder=True).vocab_size
        self.vocab_size = vocab_size or self.own_vocab_size
        self.max_length = min(position_limits(model.config), default=sys.maxsize)
        eos = generation_config.eos_token_id
        self.eos_tokens = set() if eos is None else set(torch.as_tensor(eos).flatten().tolist())
        self._prompt = self._own(input_ids)
        copies = generation_config.num_return_sequences or 1
        self._prompt_kwargs, self._config = prompt_inputs(model, self._prompt[::copies], inputs_tensor, model_kwargs)
        has_encoder = self._prompt_kwargs.get("encoder_outputs") is not None
        _, self._prompt_kwargs = model._expand_inputs_for_generation(
            expand_size=copies, is_encoder_decoder=has_encoder, input_ids=self._prompt[::copies], **self._prompt_kwargs
        )
        self._no_tokens = self._prompt[:, :0].long()
        self._is_sharded = ranks.is_sharded(model)
        self.generator: torch.Generator | None = None
        self.steps, self.seconds = 0, 0.0
        self._restart()

    @property
    def is_compiled(self) -> bool:
        return self.stepper.call is not self.stepper.model

    def use_static_cache(self, max_length: int, in_thread: bool) -> None:
        use_static_cache(self.stepper, min(max_length, self.max_length), in_thread)

    def follow(self, input_ids: torch.Tensor) -> None:
        """Continues from `input_ids`: those of the last call, some of the tokens proposed since, and one more."""
        shared = max(min(self.stepper.length, input_ids.shape[1] - 1), self._prompt.shape[1])
        self._continue_from(shared, input_ids[:, shared:])

    def follow_any(self, input_ids: torch.Tensor) -> None:
        """Continues from any `input_ids`. With another tokenizer, new text can change how earlier text is split."""
        length = min(self.stepper.length, input_ids.shape[1] - 1)
        shared = int((self.stepper.ids[:, :length] == self._own(input_ids[:, :length])).all(0).cumprod(0).sum())
        if shared < self._floor:
            self._restart()
            shared = 0
        self._continue_from(shared, input_ids[:, shared:])

    def propose(
        self,
        count: int,
        min_confidence: float = 0.0,
        is_enough: Callable[[int, list[float]], bool] | None = None,
        waits: bool = False,
    ) -> Proposal:
        """
        Drafts up to `count` tokens. With `min_confidence`, it stops once each row has had a less likely one.
        `is_enough` can stop it too, given the number of tokens so far and their confidences. With `waits` it returns
        when the device has finished, so that `seconds` is the draft's true cost.
        """
        start, stepper = time.perf_counter(), self.stepper
        length = stepper.length + stepper.offset
        tokens, all_scores, confidences = [self._no_tokens], [], list[float]()
        confident_rows = set(range(len(self._prompt)))
        for drafted in range(min(count, self.max_length - length + 1) if length else 0):
            if not confident_rows or (is_enough and is_enough(drafted, confidences)):
                break
            logits = self._next_logits()
            if not (self.keeps_scores or min_confidence or self.processors or self.own_vocab_size > self.vocab_size):
                token = logits.argmax(-1)
            else:
                scores = self._scores(logits)
                probs = scores.softmax(-1) if self.do_sample or min_confidence else None
                if self.do_sample:
                    token = torch.multinomial(probs, 1, generator=self.generator)
                else:
                    token = scores.argmax(-1, keepdim=True)
                if self.keeps_scores:
                    all_scores.append(scores)
            stepper.append(token)
            tokens.append(token)
            if min_confidence:
                # One read for both. A float holds any token id exactly.
                rows = torch.cat([torch.gather(probs, 1, token), token], dim=1).tolist()
                confidences.append(rows[0][0])
                confident_rows &= {
                    i for i, (p, t) in enumerate(rows) if p >= min_confidence and t not in self.eos_tokens
                }
        while self._any_rank_steps(False):
            self._idle()
        if waits and len(tokens) > 1 and not min_confidence:
            tokens[-1].tolist()
        self.steps, self.seconds = self.steps + len(tokens) - 1, self.seconds + time.perf_counter() - start
        scores = torch.stack(all_scores, dim=1) if all_scores else None
        return Proposal(torch.cat(tokens, dim=1), scores, confidences, is_confident=bool(confident_rows))

    def prefill_if_alone(self) -> None:
        """Feeds the prompt now, if it cannot be fed together with later tokens."""
        if self.stepper.prefills_alone and not self.stepper.is_prefilled:
            ids, self.stepper.ids = self.stepper.ids, self._prompt
            self._feed()
            self.stepper.ids = ids

    def _any_rank_steps(self, this_one: bool) -> bool:
        """A draft whose weights are sharded has to run as often on every rank."""
        return self._is_sharded and not ranks.smallest(int(not this_one), [None], self.device)

    def _idle(self) -> None:
        name = "decoder_input_ids" if self.stepper.is_encoder_decoder else "input_ids"
        encoded = {key: value for key, value in self._prompt_kwargs.items() if key == "encoder_outputs"}
        self.model(**{name: self._prompt.new_zeros(len(self._prompt), 1)}, **encoded, use_cache=False)

    def _feed(self) -> torch.Tensor:
        """Feeds the tokens that the cache lacks, and returns the logits of the last: `[batch, 1, vocab]`."""
        stepper = self.stepper
        is_block = stepper.length - stepper.seen != 1 or not stepper.is_prefilled
        self._any_rank_steps(True)
        logits = stepper.forward(1, uncompiled=is_block).logits
        if is_block:
            # Only single steps are ever taken back, so a long prompt need not be recorded. A later block has 2 tokens.
            stepper.cache.activate_past_recording(recurrent_states_to_keep=2)
            self._floor, logits = stepper.seen, logits[:, -1:]
        return logits if logits.device == self.device else logits.to(self.device)

    def _next_logits(self) -> torch.Tensor:
        if self.stepper.length > self.stepper.settled:
            self.prefill_if_alone()
        return self._feed()

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        scores = logits[:, 0, : min(self.vocab_size, self.own_vocab_size)].float()
        if scores.shape[1] < self.vocab_size:
            scores = pad(scores, (0, self.vocab_size - scores.shape[1]), value=-math.inf)
        if self.processors:
            scores = self.processors(self.stepper.ids, scores)
        # A draft that overflows, or that its processors leave no token, must not fail the call.
        return scores.nan_to_num(nan=0.0, posinf=0.0) if self.keeps_scores else scores

    def _continue_from(self, length: int, tokens: torch.Tensor) -> None:
        self.stepper.rewind(length)
        self._floor = self.stepper.seen
        self.stepper.append(self._own(tokens))
        if self.stepper.grows_own_inputs and self.stepper.is_prefilled:
            self.stepper.settle()

    def _restart(self) -> None:
        kwargs = self._prompt_kwargs | {"cache": empty_cache(self.model, self._prompt_kwargs)}
        self.stepper = Stepper(self.model, self._prompt, kwargs, self._config)
        # A sliding or recurrent cache cannot be rewound past this length.
        self._floor = 0

    def _own(self, ids: torch.Tensor) -> torch.Tensor:
        """The target's embeddings may be padded further than the draft's."""
        return ids.to(self.device).clamp(max=self.own_vocab_size - 1)
