"""Decoding of a batch whose rows run ahead of each other."""

from collections import deque
from typing import Any

import torch

from .acceptance import Verdict, accept
from .decoding import Decoding
from .draft import Draft, Proposal
from .processors import ROW_WISE, all_of
from .row_shift import RowShift, can_shift


def can_run_ragged(decoding: Decoding, draft: Draft) -> bool:
    """What is called or recorded once per position, for all rows together, needs them to advance together."""
    verifier = decoding.verifier
    records = decoding.step_outputs.recorded or verifier.logits is not None or decoding.transcript.scores is not None
    is_batch = len(decoding.transcript.finished) > 1
    return (
        is_batch and verifier.is_stateless and not records and can_shift(decoding.target) and can_shift(draft.stepper)
    )


class RaggedRows:
    """
    A row's tokens wait in `ahead` until all rows have that column, and then go to the transcript. So stop rules and
    the streamer see what they would in plain decoding.
    """

    def __init__(self, decoding: Decoding, draft: Draft) -> None:
        self.decoding, self.transcript = decoding, decoding.transcript
        self.target_shift, self.draft_shift = RowShift(decoding.target), RowShift(draft.stepper)
        self.draft = draft
        rows = range(len(self.transcript.finished))
        self.ahead: list[deque[int]] = [deque() for _ in rows]
        self.lengths = [self.transcript.length for _ in rows]
        self.last_tokens = [0 for _ in rows]
        self.live = set(rows)
        # Up to here, a row is the transcript's. After it come pads.
        self._real_lengths = list(self.lengths)

    def room(self) -> int:
        lead = max(self.lengths) - min(self.lengths[row] for row in self.live)
        return self.decoding.target.room(self.transcript.max_length + lead)

    def advance(self, proposal: Proposal) -> tuple[Any, list[int]]:
        """One pass of the target. Returns its outputs, and for each live row how many drafted tokens stood."""
        config = self.decoding.config
        outputs = self.decoding.score(proposal)
        raw = outputs.logits[:, -len(proposal) - 1 :].to(self.decoding.verifier.device, torch.float32)
        verdicts = accept(self._process(raw), proposal, config.do_sample, config.assistant_ensemble_weight)
        accepted = [self._extend(row, verdicts[row]) for row in sorted(self.live)]
        self._commit()

        self.target_shift.align(self.lengths, self.last_tokens)
        self.draft.prefill_if_alone()
        self.draft_shift.align(self.lengths, [min(token, self.draft.own_vocab_size - 1) for token in self.last_tokens])
        self.decoding.target.mark_verified()
        self.decoding.stats.count_round(len(proposal), accepted)
        return outputs, accepted

    def restore(self) -> None:
        """Gives both caches the layout of plain decoding, as far as all rows have tokens of the transcript."""
        valid = min(self.transcript.length - 1, *self._real_lengths)
        for shift in (self.target_shift, self.draft_shift):
            seen = min(valid, *(shift.stepper.seen - pad for pad in shift.pads))
            shift.lay_out([0] * len(self.lengths), self.transcript.length - 1, seen)
        self.decoding.target.ids = self.transcript.input_ids[:, :-1]
        self.decoding.target.mark_verified()

    def _extend(self, row: int, verdict: Verdict) -> int:
        accepted = 0
        for position, token in enumerate(verdict.tokens):
            self.ahead[row].append(token)
            self.last_tokens[row] = token
            self.lengths[row] += 1
            accepted += token == verdict.drafted_at(position)
            if token in self.transcript.eos_tokens or self.lengths[row] >= self.transcript.max_length:
                self.live.remove(row)
                break
        return accepted

    def _commit(self) -> None:
        transcript = self.transcript
        rows = range(len(self.ahead))
        while not transcript.is_done and all(self.ahead[row] or transcript.is_padded(row) for row in rows):
            going = {row for row in rows if not transcript.is_padded(row)}
            transcript.add([self.ahead[row].popleft() if row in going else transcript.pad_token for row in rows])
            for row in going:
                self._real_lengths[row] = transcript.length
        self.live -= {row for row in rows if transcript.is_padded(row)}

    def _process(self, raw: torch.Tensor) -> torch.Tensor:
        processors = self.decoding.verifier.processors
        if all_of(ROW_WISE, processors):
            return processors(self.decoding.target.ids, raw.flatten(0, 1)).view_as(raw)
        # Others read the length and the text so far, and may hold a value per row: one call for each column.
        ids, scores, count = self.target_shift.unshifted_ids(), raw.clone(), raw.shape[1]
        rows = torch.arange(len(self.lengths), device=raw.device)
        starts = torch.tensor(self.lengths, device=raw.device)
        for column in sorted({self.lengths[row] + step for row in self.live for step in range(count)}):
            steps = (column - starts).clamp(0, count - 1)
            is_there = (steps == column - starts)[:, None]
            scores[rows, steps] = processors(ids[:, :column], raw[rows, steps]).where(is_there, scores[rows, steps])
        return scores
