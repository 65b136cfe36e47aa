"""Turns the target's logits for a drafted block into the tokens and scores that plain decoding would give."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..configuration_utils import GenerationConfig
from ..originals import is_original
from . import acceptance
from .processors import LENGTH_FREE, STATELESS, all_of, process
from .proposal import Proposal, Verdict
from .transcript import Transcript


# Where processors are called for each length in the batch, this bounds their calls per round.
SHORT_LEAD = 8


class Verifier:
    def __init__(self, transcript: Transcript, processors: Any, config: GenerationConfig, sampler: Callable) -> None:
        self._transcript, self._processors, self._config, self._sampler = transcript, processors, config, sampler
        self._is_stateless = all_of(STATELESS, processors)
        # Logits that nobody sees need not cross to the loop device.
        is_observed = processors or config.do_sample or transcript.recorded or config.assistant_ensemble_weight
        self._device = transcript.input_ids.device if is_observed else None
        self.generator: torch.Generator | None = None

    def max_lead(self) -> int:
        """What is called or recorded once per position, for all rows together, needs them to advance together."""
        if self._transcript.recorded or not self._is_stateless:
            return 0
        return sys.maxsize if all_of(LENGTH_FREE, self._processors) else SHORT_LEAD

    def verify(self, proposal: Proposal, logits: torch.Tensor, text: Callable[[], torch.Tensor]) -> Verdict:
        """Adds to the transcript. `text` has all that was fed, and `logits` end where it does."""
        transcript, checked = self._transcript, len(proposal)
        logits = logits if logits.shape[1] == checked + 1 else logits[:, -checked - 1 :]
        accepted = {row: 0 for row in sorted(transcript.live) if not transcript.finished[row]}
        for start, part, raw in self._parts(proposal, logits):
            raw = raw if self._device is None else raw.to(self._device, torch.float32, copy=not self._is_stateless)
            scores = process(self._processors, text(), self._lengths(), raw) if self._processors else raw
            stood = transcript.add(self._choose(part, scores), scores=scores, logits=raw)
            accepted, checked = {row: accepted[row] + stood[row] for row in accepted}, max(checked, start + len(part))
            if transcript.is_done or min(stood) < len(part):
                break
        scores = scores if scores.shape[1] == logits.shape[1] else logits
        return Verdict(checked, [*accepted.values()], [*transcript.lengths], [*transcript.last_tokens], scores)

    def _parts(self, proposal: Proposal, logits: torch.Tensor) -> Iterator[tuple[int, Proposal, torch.Tensor]]:
        """A processor with state must not see a position until the tokens before it are final."""
        if self._is_stateless and proposal.unfed is None:
            yield 0, proposal, logits
            return
        count, width = len(proposal), max(len(proposal), 1) if self._is_stateless else 1
        for start in range(0, count, width):
            yield start, proposal[start : start + width], logits[:, start : start + width]
        last = proposal[count:] if proposal.unfed is None else proposal.unfed()
        yield count, Proposal(self._transcript.padded(last.tokens), last.scores), logits[:, count:]

    def _lengths(self) -> list[int]:
        """The scores of a row that needs no more tokens are not read, so it need not add a length of its own."""
        lengths, live = self._transcript.lengths, self._transcript.live
        return [length if row in live else lengths[min(live)] for row, length in enumerate(lengths)]

    def _choose(self, proposal: Proposal, scores: torch.Tensor) -> Any:
        do_sample, weight = self._config.do_sample, self._config.assistant_ensemble_weight
        if not do_sample or proposal.scores is None or not len(proposal):
            return acceptance.compare(scores, proposal, do_sample, weight, self.generator)
        if is_original(self._sampler):
            return acceptance.sample(scores, proposal, weight, self.generator)
        return acceptance.sample_by(self._sampler, self._transcript.input_ids, scores, proposal, weight)
