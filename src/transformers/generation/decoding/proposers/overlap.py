"""
`assistant_overlap=True`: the draft runs on in a thread while the target verifies (as in PEARL, arXiv 2408.11850).

During each pass the draft continues as if all that it has proposed will be accepted. The first new token is checked
against that same pass, and the others wait for the next one. After a rejection they are dropped.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ....utils import ModelOutput
from ..types import Proposal, Quota, Request, Verdict
from .base import Proposer
from .draft import Draft
from .thread_state import as_in_this_thread


class Overlap(Proposer):
    """Only the worker touches the draft, in the order of its jobs. No result depends on which thread is faster."""

    def __init__(self, draft: Draft, devices: list[torch.device], max_length: int, seed: int, compiles: bool) -> None:
        """
        Args:
            devices: Those that the draft touches. The last is its own.
            seed: For the draft's samples.
        """
        super().__init__(draft.device, draft.clock)
        self._draft = draft
        self._max_length = max_length
        self._seed = seed
        self._compiles = compiles
        self._rounds = 0
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="draft")
        self._run_as_here = as_in_this_thread(devices)
        self._jobs: deque[Future[Any]] = deque()
        self._is_abandoned = threading.Event()

    def begin(self, requests: list[Request]) -> None:
        self._requests = requests
        # Drafted in the last round, and to be fed in the next
        self._pending = Proposal(requests[0].prompt.new_empty(len(requests), 0))

    def propose(self, quota: Quota, room: int) -> Proposal:
        # What would follow a token that the target has no room for is of no use.
        left_in_text = self._max_length - self._requests[0].length - 1 - self._pending.width
        count = min(quota.model_tokens, left_in_text) if self._pending.width <= room else 0
        self._pending = self._pending.part(0, room)
        self._is_abandoned = threading.Event()

        first = self._submit(partial(self._draft_first, min(count, 1), quota.min_confidence, self._rounds))
        self._rest = self._submit(
            partial(self._draft_rest, first, count - 1, quota.min_confidence, self._is_abandoned)
        )
        if self._compiles and self._rounds < 2:
            wait([self._rest])  # while it compiles, torch tells every thread that it is being traced
        self._rounds += 1
        return replace(self._pending, next_token=partial(self._wait_for_first, first))

    def accept(self, verdict: Verdict, outputs: ModelOutput) -> None:
        is_all_accepted = min(verdict.accepted) > self._pending.width
        if is_all_accepted and any(request.is_live for request in self._requests):
            self._pending = self._result(self._rest)
            return
        self._is_abandoned.set()
        self._pending = self._pending.part(0, 0)
        self._submit(partial(self._draft.keep, verdict.lengths, verdict.last_tokens))

    def end(self, text: Tensor) -> None:
        self._is_abandoned.set()
        self._worker.shutdown()  # takes one step of the draft at most
        self._draft.close(text)
        self._raise_errors()

    def _draft_first(self, count: int, min_confidence: float, round_index: int) -> Proposal:
        self._draft.seed(self._seed + round_index)  # how far an abandoned round got depends on timing
        return self._draft.propose(count, min_confidence)

    def _draft_rest(
        self, first: Future[Proposal], count: int, min_confidence: float, is_abandoned: threading.Event
    ) -> Proposal:
        if not first.result().is_confident:
            count = 0
        return self._draft.propose(count, min_confidence, is_abandoned=is_abandoned.is_set)

    def _wait_for_first(self, job: Future[Proposal]) -> Proposal:
        start = perf_counter()
        first = self._result(job)
        self.seconds_waited_for += perf_counter() - start
        return first

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        self._jobs.append(self._worker.submit(self._run_as_here, job))
        return self._jobs[-1]

    def _result(self, job: Future[Proposal]) -> Proposal:
        wait([job])
        self._raise_errors()  # the earliest one first
        return job.result()

    def _raise_errors(self) -> None:
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()
