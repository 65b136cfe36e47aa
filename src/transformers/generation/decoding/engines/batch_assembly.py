"""Builds the parts that a plan for continuous batching names."""

from typing import TYPE_CHECKING

from ....placement import cpu_linear
from ....utils import logging
from ...continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor
from ..batch_plan import BatchPlan
from ..capabilities.speed import speed_of
from ..proposers.base import Proposer
from ..proposers.lookup import Lookup
from ..proposers.paged import PagedProposer
from ..proposers.paged_runner import PagedRunner
from ..rules.adaptive import AdaptiveSchedule
from ..rules.costs import BatchCosts
from ..rules.processors import LENGTH_FREE
from ..rules.schedules import FixedSchedule, Schedule
from ..runners.ring import widen_ring
from .batches import LONGEST_DRAFT, BatchEngine


if TYPE_CHECKING:
    from ...continuous_batching.continuous_api import ContinuousBatchingManager, ContinuousBatchProcessor

logger = logging.get_logger(__name__)


class BatchAssembly:
    """It is made before the target's cache is sized, so that this sees the memory that the draft's leaves."""

    def __init__(self, manager: "ContinuousBatchingManager", plan: BatchPlan) -> None:
        self._model = manager.model
        self._plan = plan
        self._vocab_size = manager.model.config.get_text_config().vocab_size
        self._paged = None
        if plan.draft_model is not None:
            config = manager.continuous_batching_config
            most_tokens = config.num_blocks and config.num_blocks * config.page_size
            runner = PagedRunner(plan.draft_model, most_tokens, LONGEST_DRAFT)
            self._paged = PagedProposer(plan.draft_model, runner, self._vocab_size)

    def engine(self, processor: "ContinuousBatchProcessor") -> BatchEngine | None:
        for each in processor.logit_processor.logits_processor:
            is_supported = getattr(each, "supports_continuous_batching", None) or type(each) in LENGTH_FREE
            if not (is_supported or isinstance(each, ContinuousBatchingLogitsProcessor)):
                name = type(each).__name__
                logger.warning(f"Continuous batching goes without a draft: {name} may hold state. Leave it out.")
                return None

        widen_ring(processor.cache, LONGEST_DRAFT)
        has_kernel = not processor.model_runner.pad_inputs and not cpu_linear.obstacle_to_fast_linear(self._model)
        kernel = cpu_linear.with_fast_linear if has_kernel and not cpu_linear.has_planned_kernel(self._model) else None
        costs = self._costs(has_graphs=processor.model_runner.use_cuda_graph_decode)
        return BatchEngine(processor, self._proposer(), self._schedule(costs), costs, kernel)

    def _proposer(self) -> Proposer:
        lookup_tokens = min(self._plan.settings.lookup_tokens, LONGEST_DRAFT)
        if self._paged is not None and not lookup_tokens:
            return self._paged
        return Lookup(list(range(1, lookup_tokens + 1)), self._vocab_size, rows_advance_alone=True, model=self._paged)

    def _schedule(self, costs: BatchCosts) -> Schedule:
        settings = self._plan.settings
        length = 0 if self._paged is None else min(settings.length, LONGEST_DRAFT)
        if settings.is_adaptive:
            return AdaptiveSchedule(costs, range(1, length + 1))
        return FixedSchedule(length, is_heuristic=length > 0 and settings.schedule.startswith("heuristic"))

    def _costs(self, has_graphs: bool) -> BatchCosts:
        plain = speed_of(self._model, is_replayed=has_graphs)
        with_drafts = speed_of(self._model)
        paged = self._paged
        if paged is None or self._plan.draft_model is None:
            return BatchCosts(plain.seconds, with_drafts.seconds, lambda tokens: 0.0, lambda: 0)
        draft = speed_of(self._plan.draft_model, bytes_share=0.5 if paged.runner.has_half_weights else 1.0)
        return BatchCosts(plain.seconds, with_drafts.seconds, draft.seconds, lambda: paged.unread_tokens)
