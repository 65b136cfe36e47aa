"""The target's side of assisted decoding, whatever proposes the tokens."""

import time
from typing import Any

import torch

from ..configuration_utils import GenerationConfig
from ..logits_process import LogitsProcessorList
from ..stopping_criteria import StoppingCriteriaList
from .draft import Proposal
from .stats import DraftStats
from .step_outputs import StepOutputs
from .target import Target
from .transcript import Transcript
from .verifier import Verifier


def last(logits: torch.Tensor, count: int) -> torch.Tensor:
    return logits if logits.shape[1] == count else logits[:, -count:]


class Decoding:
    def __init__(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        streamer: Any,
        model_kwargs: dict[str, Any],
    ) -> None:
        self.config = generation_config
        self.target = Target(model, input_ids, model_kwargs, generation_config)
        self.transcript = Transcript(input_ids, stopping_criteria, generation_config, streamer)
        self.verifier = Verifier(self.transcript, logits_processor, generation_config)
        self.step_outputs = StepOutputs(generation_config, model.config.is_encoder_decoder)
        self.stats, self._start = DraftStats(), time.perf_counter()

    def room(self) -> int:
        return self.target.room(self.transcript.max_length)

    def advance(self, proposal: Proposal, **overrides: Any) -> tuple[Any, int]:
        """One pass of the target. Returns its outputs, and the number of drafted tokens that stood."""
        with self.stats.timing("target_seconds"):
            start, live_rows = self.transcript.length, self.transcript.finished.count(False)
            outputs = self.score(proposal, **overrides)
            accepted = self.verifier.verify(proposal, last(outputs.logits, len(proposal) + 1))
            self.keep(outputs, len(proposal), self.transcript.length - start)
        self.stats.count_round(len(proposal), [accepted] * live_rows)
        return outputs, accepted

    def score(self, proposal: Proposal, **overrides: Any) -> Any:
        self.pad_finished_rows(proposal)
        return self.target.score(proposal.tokens, **overrides)

    def pad_finished_rows(self, proposal: Proposal) -> None:
        """They get pads whatever their draft says, and must not hold the other rows back."""
        padded = [row for row in range(len(self.transcript.finished)) if self.transcript.is_padded(row)]
        if padded and len(proposal):
            proposal.tokens = proposal.tokens.clone()
            proposal.tokens[padded] = self.transcript.pad_token

    def keep(self, outputs: Any, drafted: int, kept: int) -> None:
        self.step_outputs.record(outputs, drafted, kept)
        self.target.keep(self.transcript.input_ids)

    def idle(self) -> None:
        """A pass that changes nothing, for a rank that is done while others still need its shard of the weights."""
        self.target.score(self.target.ids[:, :0])
        self.target.rewind_cache(self.target.length - 1)

    def output(self, output_class: type) -> Any:
        fields = {
            "sequences": self.transcript.input_ids,
            "scores": self.transcript.scores,
            "logits": self.verifier.logits,
            "cache": self.target.cache,
            **self.step_outputs.recorded,
        }
        if self.target.is_encoder_decoder:
            for name in ("attentions", "hidden_states"):
                if getattr(self.config, f"output_{name}"):
                    fields[f"encoder_{name}"] = self.target.kwargs["encoder_outputs"].get(name)
        output = output_class(**fields)
        # Not a field: those have fixed places in `to_tuple()`, and are all taken to be tensors or caches.
        output.draft_stats = self.stats
        if not self.stats.draft_seconds:  # a candidate generator has no clock of its own, and has the rest of the time
            self.stats.draft_seconds = time.perf_counter() - self._start - self.stats.target_seconds
        return output
