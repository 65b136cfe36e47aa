"""
`assistant_overlap=True`: the draft runs on in a thread while the target verifies (as in PEARL, arXiv 2408.11850).

During each pass the draft continues as if all that it has proposed will stand. The first new token is checked against
that same pass, and the others wait for the next one. After a rejection they are dropped, and the target goes on.
"""

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from . import ranks
from .decoding import Decoding
from .draft import Draft, Proposal
from .thread_state import as_in_this_thread


def obstacle_to_overlap(model: Any, draft_model: Any) -> str | None:
    if not set(model.modules()).isdisjoint(draft_model.modules()):
        return "it shares modules with the target"
    return (
        "it is spread over ranks, whose collectives must come in one order"
        if ranks.communicates(draft_model)
        else None
    )


class Overlap:
    """Only the worker touches the draft, in the order of its jobs. No result depends on which thread is faster."""

    def __init__(self, decoding: Decoding, draft: Draft) -> None:
        self.decoding, self.draft = decoding, draft
        self.pending = Proposal(decoding.transcript.input_ids[:, :0])
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="draft")
        self._run = as_in_this_thread(draft.device)
        self._jobs: deque[Future] = deque()
        self._abandoned = threading.Event()
        # A generator of its own, seeded anew in each round: how far an abandoned round got depends on timing.
        self._seed = 0
        if draft.do_sample:
            self._seed = int(torch.randint(2**62, (), device=decoding.transcript.input_ids.device))
            draft.generator = torch.Generator(draft.device)

    def advance(self, count: int, min_confidence: float) -> tuple[Any, Proposal, int]:
        """One pass. Returns the target's outputs, the drafted tokens that were checked, and how many of them stood."""
        decoding, pending = self.decoding, self.pending
        stats, transcript = decoding.stats, decoding.transcript
        room = decoding.room()
        # Tokens that the target has no room for are of no use, and neither is what would follow them.
        count = max(min(count, transcript.max_length - transcript.length - len(pending) - 1), 0)
        is_cut, pending = len(pending) > room, pending[:room]
        count = 0 if is_cut else count

        self._abandoned = abandoned = threading.Event()
        first = self._submit(self._draft_first, min(count, 1), min_confidence, stats.rounds)
        rest = self._submit(self._draft_rest, first, count - 1, min_confidence, abandoned)
        if self.draft.is_compiled and stats.rounds < 2:
            wait([rest])  # while it compiles, torch tells every thread that it is being traced

        with stats.timing("target_seconds"):
            start = transcript.length
            outputs = decoding.score(pending)
            logits = outputs.logits[:, -len(pending) - 1 :]
            checked, accepted = pending, decoding.verifier.verify(pending, logits[:, :-1])
        goes_on = accepted == len(pending) and not transcript.is_done
        if goes_on:
            guess = self._result(first)
            decoding.pad_finished_rows(guess)
            with stats.timing("target_seconds"):
                goes_on = bool(decoding.verifier.verify(guess, logits[:, -1:])) and not transcript.is_done
            checked, accepted = pending.joined(guess), accepted + goes_on
        decoding.keep(outputs, len(pending), transcript.length - start)
        stats.count_round(len(checked), [accepted] * len(transcript.finished))

        if goes_on:
            self.pending = self._result(rest)
        else:
            abandoned.set()
            self.pending = pending[:0]
            self._submit(self.draft.follow, transcript.input_ids)
        return outputs, checked, accepted

    def close(self) -> None:
        """Returns when the worker has ended, which takes one step of the draft at most."""
        self._abandoned.set()
        self._worker.shutdown()

    def raise_errors(self) -> None:
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()

    def _draft_first(self, count: int, min_confidence: float, round_index: int) -> Proposal:
        if self.draft.generator is not None:
            self.draft.generator.manual_seed(self._seed + round_index)
        return self.draft.propose(count, min_confidence)

    def _draft_rest(self, first: Future, count: int, min_confidence: float, abandoned: threading.Event) -> Proposal:
        count = count if first.result().is_confident else 0
        return self.draft.propose(count, min_confidence, lambda *_: abandoned.is_set())

    def _submit(self, job: Any, *args: Any) -> Future:
        self._jobs.append(self._worker.submit(self._run, job, *args))
        return self._jobs[-1]

    def _result(self, job: Future) -> Proposal:
        wait([job])
        self.raise_errors()  # the earliest one first
        return job.result()
