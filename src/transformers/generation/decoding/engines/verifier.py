"""Turns the target's logits for a drafted block into the tokens and scores that plain decoding would give."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..rules import acceptance
from ..rules.processors import STATELESS, all_of, process
from ..types import Call, Choice, Proposal, Verdict
from .transcript import Transcript


class _Part(NamedTuple):
    """Some positions of a round, which are verified together."""

    start: int
    proposal: Proposal
    logits: Tensor


class Verifier:
    def __init__(self, call: Call, transcript: Transcript, noise: torch.Generator | None) -> None:
        """`noise` is None for the default one of the loop's device."""
        self._transcript = transcript
        self._processors = call.processors
        self._config = call.config
        self._noise = noise
        self._is_stateless = all_of(STATELESS, call.processors)
        # Logits that nobody sees need not cross to the loop's device.
        config = call.config
        is_observed = call.processors or config.do_sample or transcript.recorded or config.assistant_ensemble_weight
        self._device = call.input_ids.device if is_observed else None

    def verify(self, proposal: Proposal, logits: Tensor, text: Callable[[], Tensor]) -> Verdict:
        """Adds to the transcript. `text` has all that was fed, and `logits` end where it does."""
        transcript = self._transcript
        if logits.shape[1] != proposal.width + 1:
            logits = logits[:, -proposal.width - 1 :]
        rows = [row for row, request in enumerate(transcript.requests) if request.is_live]
        accepted = {row: 0 for row in rows if not transcript.finished[row]}

        checked = proposal.width
        for part in self._parts(proposal, logits):
            own_logits = part.logits
            if self._device is not None:
                own_logits = own_logits.to(self._device, torch.float32, copy=not self._is_stateless)
            scores = own_logits
            if self._processors:
                scores = process(self._processors, text(), self._lengths(), own_logits)
            counts = transcript.add(self._choose(part.proposal, scores), {"scores": scores, "logits": own_logits})
            for row in accepted:
                accepted[row] += counts[row]
            checked = max(checked, part.start + part.proposal.width)
            if transcript.is_done or min(counts) < part.proposal.width:
                break

        drafted = {row: checked if proposal.counts is None else proposal.counts[row] for row in accepted}
        return Verdict(
            checked=checked,
            drafted=list(drafted.values()),
            # Filler can be right by chance.
            accepted=[min(accepted[row], drafted[row]) for row in accepted],
            lengths=[request.length for request in transcript.requests],
            last_tokens=[request.new_tokens[-1] for request in transcript.requests],
            scores=scores if scores.shape[1] == logits.shape[1] else logits,
        )

    def _parts(self, proposal: Proposal, logits: Tensor) -> Iterator[_Part]:
        """A processor with state must not see a position until the tokens before it are final."""
        if self._is_stateless and proposal.next_token is None:
            yield _Part(0, proposal, logits)
            return
        width = proposal.width
        positions_per_part = max(width, 1) if self._is_stateless else 1
        for start in range(0, width, positions_per_part):
            end = start + positions_per_part
            yield _Part(start, proposal.part(start, end), logits[:, start:end])
        last = proposal.part(width) if proposal.next_token is None else proposal.next_token()
        yield _Part(width, Proposal(self._transcript.padded(last.tokens), last.scores), logits[:, width:])

    def _lengths(self) -> list[int]:
        """The scores of a row that needs no more tokens are not read, so it need not add a length of its own."""
        requests = self._transcript.requests
        any_live = next(request for request in requests if request.is_live)
        return [request.length if request.is_live else any_live.length for request in requests]

    def _choose(self, proposal: Proposal, scores: Tensor) -> list[Choice]:
        target_weight = self._config.assistant_ensemble_weight
        if self._config.do_sample and proposal.scores is not None and proposal.width:
            return acceptance.sample(scores, proposal, target_weight, self._noise)
        return acceptance.compare(scores, proposal, self._config.do_sample, target_weight, self._noise)
