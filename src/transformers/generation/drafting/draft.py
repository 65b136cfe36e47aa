"""A draft model that steps on its own device, with its own cache and processors."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad

from ..configuration_utils import GenerationConfig
from ..logits_process import LogitsProcessorList
from .draft_inputs import cache_inputs, prompt_inputs
from .stepper import Stepper, position_limits


@dataclass
class Proposal:
    """What a draft hands to the target. It stays on the draft's device, and only what is read of it crosses."""

    tokens: torch.Tensor  # [batch, count]
    scores: torch.Tensor | None = None  # [batch, count, vocab], that the tokens were drawn from
    confidences: list[float] = field(default_factory=list)  # [count], of the first row, if they were checked

    def __len__(self) -> int:
        return self.tokens.shape[1]

    def __getitem__(self, positions: slice) -> "Proposal":
        scores = None if self.scores is None else self.scores[:, positions]
        return Proposal(self.tokens[:, positions], scores, self.confidences[positions])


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
        self.model, self.processors, self.device = model, processors, model.device
        self.do_sample = generation_config.do_sample
        self.keeps_scores = self.do_sample or generation_config.assistant_ensemble_weight is not None
        self.own_vocab_size = model.config.get_text_config(decoder=True).vocab_size
        self.vocab_size = vocab_size or self.own_vocab_size
        self.max_length = min(position_limits(model.config), default=math.inf)
        eos = generation_config.eos_token_id
        self.eos_tokens = set() if eos is None else set(torch.as_tensor(eos).flatten().tolist())
        self._prompt = self._own(input_ids)
        self._prompt_kwargs, self._config = prompt_inputs(model, self._prompt, inputs_tensor, model_kwargs)
        self._restart()

    def follow(self, input_ids: torch.Tensor) -> None:
        """Continues from `input_ids`: those of the last call, some of the tokens proposed since, and one more."""
        shared = max(min(self.stepper.ids.shape[1], input_ids.shape[1] - 1), self._prompt.shape[1])
        self._continue_from(shared, input_ids[:, shared:])

    def follow_any(self, input_ids: torch.Tensor) -> None:
        """Continues from any `input_ids`. With another tokenizer, new text can change how earlier text is split."""
        length = min(self.stepper.ids.shape[1], input_ids.shape[1] - 1)
        shared = int((self.stepper.ids[:, :length] == self._own(input_ids[:, :length])).all(0).cumprod(0).sum())
        if shared < self._floor:
            self._restart()
            shared = 0
        self._continue_from(shared, input_ids[:, shared:])

    def propose(self, count: int, min_confidence: float = 0.0) -> Proposal:
        """Drafts up to `count` tokens. With `min_confidence`, it stops once each row has had a less likely one."""
        stepper = self.stepper
        count = min(count, self.max_length - stepper.offset - stepper.ids.shape[1] + 1)
        if not stepper.ids.shape[1] + stepper.offset:
            count = 0
        tokens, all_scores, confidences = [stepper.ids[:, :0]], [], []
        confident_rows = set(range(stepper.ids.shape[0]))
        for _ in range(count):
            scores = self._next_scores()
            token = torch.multinomial(scores.softmax(-1), 1) if self.do_sample else scores.argmax(-1, keepdim=True)
            stepper.append(token)
            tokens.append(token)
            if self.keeps_scores:
                all_scores.append(scores)
            if min_confidence:
                # One read for both. A float holds any token id exactly.
                rows = torch.cat([scores.softmax(-1).gather(1, token), token], dim=1).tolist()
                confidences.append(rows[0][0])
                confident_rows &= {
                    i for i, (p, t) in enumerate(rows) if p >= min_confidence and t not in self.eos_tokens
                }
                if not confident_rows:
                    break
        return Proposal(torch.cat(tokens, dim=1), torch.stack(all_scores, dim=1) if all_scores else None, confidences)

    def _next_scores(self) -> torch.Tensor:
        stepper = self.stepper
        if stepper.prefills_alone and not stepper.is_prefilled and stepper.ids.shape[1] > stepper.settled:
            ids, stepper.ids = stepper.ids, stepper.ids[:, : stepper.settled]
            stepper.forward(1)
            stepper.ids = ids
        is_block = stepper.ids.shape[1] - stepper.seen != 1 or not stepper.is_prefilled
        logits = stepper.forward(1).logits[:, -1]
        if is_block:
            # Only single steps are ever taken back, so a long prompt need not be recorded.
            stepper.cache.activate_past_recording(recurrent_states_to_keep=0)
            self._floor = stepper.seen

        scores = logits[:, : min(self.vocab_size, self.own_vocab_size)].to(self.device, torch.float32)
        if scores.shape[1] < self.vocab_size:
            scores = pad(scores, (0, self.vocab_size - scores.shape[1]), value=-math.inf)
        if self.processors:
            scores = self.processors(stepper.ids, scores)
        # A draft that overflows, or that its processors leave no token, must not fail the call.
        return scores.nan_to_num(nan=0.0, posinf=0.0) if self.keeps_scores else scores

    def _continue_from(self, length: int, tokens: torch.Tensor) -> None:
        self.stepper.rewind(length)
        self._floor = self.stepper.seen
        self.stepper.append(self._own(tokens))
        if self.stepper.is_prefilled:
            self.stepper.settle()

    def _restart(self) -> None:
        kwargs = self._prompt_kwargs | cache_inputs(self.model, self._prompt_kwargs)
        self.stepper = Stepper(self.model, self._prompt, kwargs, self._config)
        # A sliding or recurrent cache cannot be rewound past this length.
        self._floor = 0

    def _own(self, ids: torch.Tensor) -> torch.Tensor:
        """The target's embeddings may be padded further than the draft's."""
        return ids.to(self.device).clamp(max=self.own_vocab_size - 1)
