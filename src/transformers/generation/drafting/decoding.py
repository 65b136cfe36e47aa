"""The target's side of assisted decoding, whatever proposes the tokens."""

from typing import Any

import torch

from ..configuration_utils import GenerationConfig
from ..logits_process import LogitsProcessorList
from ..stopping_criteria import StoppingCriteriaList
from .draft import Proposal
from .step_outputs import StepOutputs
from .stepper import Target
from .transcript import Transcript
from .verifier import Verifier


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

    def room(self) -> int:
        return 0 if self.transcript.is_done else self.target.room(self.transcript.max_length)

    def advance(self, proposal: Proposal, **overrides: Any) -> tuple[Any, int]:
        """One pass of the target. Returns its outputs, and the number of tokens that it added."""
        outputs = self.target.score(proposal.tokens, **overrides)
        kept = self.verifier.verify(proposal, outputs.logits[:, -len(proposal) - 1 :])
        self.step_outputs.record(outputs, len(proposal), kept)
        self.target.keep(self.transcript.input_ids)
        return outputs, kept

    def idle(self) -> None:
        """A pass that changes nothing, for a rank that is done while others still need its shard of the weights."""
        self.target.score(self.target.ids[:, :0])
        self.target.keep(self.transcript.input_ids)

    def output_fields(self) -> dict[str, Any]:
        """The fields of `generate()`'s output."""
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
        return fields
