"""
Drafts under continuous batching. Upstream's processor calls `propose`, `compute_batch` and `accept` in each step.

The target chooses a token at each drafted position, with its usual processors and sampling. A drafted token is
accepted if it equals that choice, so each request gets the tokens, or the distribution, of plain decoding.
"""

import copy
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...continuous_batching.requests import FutureRequestState, RequestState, RequestStatus
from ...continuous_batching.utils import stream_context
from ..proposers.base import Proposer
from ..rules.acceptance import until_eos, up_to_first_rejection
from ..rules.costs import BatchCosts
from ..rules.schedules import Schedule
from ..runners.runner import Kernel
from ..types import Quota, Request, RoundReport


if TYPE_CHECKING:
    from ...continuous_batching.continuous_api import ContinuousBatchProcessor

LONGEST_DRAFT = 15
# The cache is sized without the logits of drafted tokens, so a pass takes only so many.
MAX_DRAFTED_PER_PASS = 128
# A larger batch keeps any device busy. It costs not even a lookup.
MAX_DRAFTING_REQUESTS = 32


@dataclass
class _Round:
    quota: Quota
    was_drafted: bool
    # By request id, for each request that was decoding
    drafts: dict[str, list[int]] = field(default_factory=dict)


class BatchEngine:
    def __init__(
        self,
        processor: "ContinuousBatchProcessor",
        proposer: Proposer,
        schedule: Schedule,
        costs: BatchCosts,
        kernel: Kernel | None,
    ) -> None:
        self._processor = weakref.proxy(processor)
        self._cache = processor.cache
        self._proposer = proposer
        self._schedule = schedule
        self._costs = costs
        self._kernel = kernel
        # By the identity of upstream's state, since a preempted request comes back as another under the same id
        self._requests: dict[int, tuple[RequestState, Request]] = {}
        self._round: _Round | None = None

    def propose(self, batch: list[FutureRequestState], tokens_read: int) -> int:
        """Adds drafted tokens to the scheduled requests, and returns their number."""
        self._round = None
        rows = [future for future in batch if _is_decoding(future)]
        is_cache_short = self._processor.scheduler.starved_requests or tokens_read > self._cache.max_tokens_read
        if is_cache_short or not 0 < len(rows) <= MAX_DRAFTING_REQUESTS:
            return 0

        self._proposer.begin(self._follow([future.state for future in rows]))
        scheduled = sum(future.query_length for future in batch)
        self._costs.set_batch(len(rows), scheduled)
        quota = self._schedule.quota(self._proposer.lookup_chances())
        share_of_pass = min(self._cache.max_batch_tokens - scheduled, MAX_DRAFTED_PER_PASS) // len(rows)
        rooms = [min(self._room(future.state), share_of_pass) for future in rows]
        steps_before = self._proposer.clock.steps
        proposal = self._proposer.propose(quota, max(rooms))

        self._round = _Round(quota, was_drafted=self._proposer.clock.steps > steps_before)
        assert proposal.counts is not None
        for future, tokens, count, room in zip(rows, proposal.tokens.tolist(), proposal.counts, rooms):
            state = future.state
            drafted = tokens[: min(count, room)]
            if drafted and not self._cache.can_store_request_tokens(state, 1 + len(drafted)):
                drafted = []
            state.tokens_to_process = state.tokens_to_process + drafted
            future.query_length += len(drafted)
            self._round.drafts[state.request_id] = drafted
        return sum(map(len, self._round.drafts.values()))

    def compute_batch(self, model: nn.Module, inputs: dict[str, Any]) -> None:
        has_drafts = self._round is not None and any(self._round.drafts.values())
        compute: Any = self._score_drafts if has_drafts else self._processor.model_runner.compute_batch
        if self._kernel is not None:
            compute = self._kernel(compute)
        compute(model, inputs)

    def accept(
        self, batch: list[FutureRequestState], chosen: list[int], logprobs: list[float] | None
    ) -> tuple[list[FutureRequestState], list[int], list[float] | None]:
        """Takes the target's choices. Returns the same three as for a batch with an entry for each kept token."""
        if self._round is None:
            return batch, chosen, logprobs
        entries = []
        kept_rows: list[int] = []
        accepted = []
        row = 0
        for future in batch:
            drafted = self._round.drafts.get(future.state.request_id, [])
            count = int(future.has_new_token)
            if drafted:
                choice = up_to_first_rejection(drafted, chosen[row : row + len(drafted) + 1])
                count = len(until_eos(choice.tokens, future.state._eos_token_ids))
                entries += self._keep(future, len(drafted), count)
            else:
                entries.append(future)
            if future.state.request_id in self._round.drafts:
                accepted.append(count - 1)
            kept_rows += range(row, row + count)
            row += future.has_new_token + len(drafted)

        counts = [len(drafted) for drafted in self._round.drafts.values()]
        report = RoundReport(self._round.quota, counts, accepted, self._round.was_drafted, was_held=not any(counts))
        self._schedule.update(report)
        self._round = None
        kept_logprobs = None if logprobs is None else [logprobs[row] for row in kept_rows]
        return entries, [chosen[row] for row in kept_rows], kept_logprobs

    def _follow(self, states: list[RequestState]) -> list[Request]:
        """The requests of the proposer. Each reads the list of new tokens that its state fills."""
        known = self._requests
        self._requests = {}
        for state in states:
            if id(state) in known:
                self._requests[id(state)] = known[id(state)]
            else:
                prompt = torch.tensor(state.initial_tokens, device="cpu")
                self._requests[id(state)] = (state, Request(prompt, None, state.generated_tokens))
        return [request for _, request in self._requests.values()]

    def _room(self, state: RequestState) -> int:
        """How many drafted tokens it can take. Near any of its ends it goes token by token, as plain decoding does."""
        length = state.current_len() + 1
        room = min(state._new_tokens_limit - state.generated_len() - 1, LONGEST_DRAFT)
        positions = getattr(self._processor.config, "max_position_embeddings", None)
        if positions is not None:
            room = min(room, positions - length)
        return max(room, 0) if self._cache.can_hold_request(length + room + 1) else 0

    def _score_drafts(self, model: nn.Module, inputs: dict[str, Any]) -> None:
        """Runs upstream's step with a row of logits for each drafted token too. No graph has that shape."""
        assert self._round is not None
        io = self._processor.inputs_and_outputs
        runner = self._processor.model_runner
        columns = []
        rows = []
        end = 0
        for future in io.requests_in_batch:
            end += future.query_length
            drafted = len(self._round.drafts.get(future.state.request_id, ()))
            for later in range(drafted, -1, -1) if future.has_new_token else ():
                columns.append(end - 1 - later)
                rows.append(_as_without(future, later))

        # These copies block, and so come after all that upstream has queued to prepare the inputs.
        arguments = inputs["logits_processor_args"].new_empty(runner.logit_processor.tensors_required, len(rows))
        inputs["logits_processor_args"] = runner.logit_processor.prepare_tensor_args(rows, arguments)
        inputs["logits_indices"] = inputs["logits_indices"].new_tensor(columns)
        if runner.supports_logits_to_keep(model):
            inputs["logits_to_keep"] = inputs["logits_indices"]
        with stream_context(io.compute_stream):
            runner._forward_process_and_sample(model, inputs, *io.get_cb_kwargs())
        io.num_request_in_batch = len(rows)  # so many choices are read

    def _keep(self, future: FutureRequestState, drafted: int, count: int) -> list[FutureRequestState]:
        """Takes the cache back to `count` of the tokens that were fed. Only pages that those fill may be shared."""
        state = future.state
        state.position_offset -= future.query_length
        complete_blocks = self._cache.count_new_complete_blocks(state, count)
        state.position_offset += count
        state.token_counts.update(drafted=drafted, accepted=count - 1)
        earlier = [FutureRequestState(state, True, {}, 1)] * (count - 1)
        return [*earlier, FutureRequestState(state, True, complete_blocks, 1)]


def _is_decoding(future: FutureRequestState) -> bool:
    """Whether it is fed just its latest token, and is not coming back from RAM in this step."""
    state = future.state
    is_stepping = state.status == RequestStatus.DECODING and future.has_new_token and future.query_length == 1
    return is_stepping and bool(state.generated_tokens) and not state.is_cpu_offloaded


def _as_without(future: FutureRequestState, later: int) -> FutureRequestState:
    """The request as a logits processor would see it, had its last `later` tokens not been fed."""
    state = copy.copy(future.state)
    state.position_offset -= later
    return FutureRequestState(state, True, {}, 1)
