"""Turns the target's logits for a drafted block into the tokens and scores that plain decoding would give."""

import torch

from ..configuration_utils import GenerationConfig
from ..logits_process import LogitsProcessorList
from .acceptance import accept
from .draft import Proposal
from .processors import ROW_WISE, STATELESS, all_of
from .transcript import Transcript


class Verifier:
    """All rows advance together, as far as each of them kept its drafted tokens."""

    def __init__(
        self, transcript: Transcript, processors: LogitsProcessorList, generation_config: GenerationConfig
    ) -> None:
        self.transcript, self.processors, self.config = transcript, processors, generation_config
        keeps_logits = generation_config.return_dict_in_generate and generation_config.output_logits
        self.logits: tuple | None = () if keeps_logits else None
        self.is_stateless = all_of(STATELESS, processors)
        is_observed = processors or generation_config.do_sample or keeps_logits or transcript.scores is not None
        # Logits that nobody sees need not cross to the loop device.
        self.device = transcript.input_ids.device if is_observed else None

    def verify(self, proposal: Proposal, logits: torch.Tensor) -> int:
        """Adds tokens to the transcript, and returns how many were drafted. `logits` start at the last final token."""
        transcript, accepted = self.transcript, 0
        # A processor with state must not see a position until the tokens before it are final.
        width = max(logits.shape[1], 1) if self.is_stateless else 1
        for start in range(0, logits.shape[1], width):
            part, raw = proposal, logits
            if not self.is_stateless:
                part, raw = proposal[start : start + 1], logits[:, start : start + 1].clone()
            if self.device is not None or self.config.assistant_ensemble_weight is not None:
                raw = raw.to(self.device, torch.float32)
            scores = self._process(raw, part)
            rows = accept(scores, part, self.config.do_sample, self.config.assistant_ensemble_weight)
            for position in range(raw.shape[1]):
                if transcript.scores is not None:
                    transcript.scores += (scores[:, position].clone(),)
                if self.logits is not None:
                    self.logits += (raw[:, position].clone(),)
                column = [
                    transcript.pad_token if transcript.is_padded(index) else row.tokens[position]
                    for index, row in enumerate(rows)
                ]
                transcript.add(column)
                if column != [row.drafted_at(position) for row in rows]:
                    return accepted
                accepted += 1
                if transcript.is_done:
                    return accepted
        return accepted

    def _process(self, raw: torch.Tensor, proposal: Proposal) -> torch.Tensor:
        if not self.processors:
            return raw
        input_ids = self.transcript.input_ids
        if all_of(ROW_WISE, self.processors):
            return self.processors(input_ids, raw.flatten(0, 1)).view_as(raw)
        length = input_ids.shape[1]
        if raw.shape[1] > 1:
            input_ids = torch.cat([input_ids, proposal.tokens.to(input_ids.device)], dim=1)
        return torch.stack([self.processors(input_ids[:, : length + i], raw[:, i]) for i in range(raw.shape[1])], 1)
