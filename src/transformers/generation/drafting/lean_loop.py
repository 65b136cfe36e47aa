"""The loop for a draft model that shares the target's tokenizer."""

from contextlib import ExitStack
from typing import Any

from ...utils import logging
from ..configuration_utils import GenerationConfig
from . import draft_cache, ranks
from .candidate_loop import NEEDS_PLAIN_DRAFT
from .decoding import Decoding
from .draft import Proposal
from .measured import MeasuredSchedule
from .overlap import Overlap, obstacle_to_overlap
from .ragged import RaggedRows, can_run_ragged


logger = logging.get_logger(__name__)


def warn_takes_turns(reason: str) -> None:
    logger.warning_once(f"`assistant_overlap` is ignored, and the draft takes turns with the target: {reason}.")


def refuse_lean_options(generation_config: GenerationConfig, assistant_cache: Any) -> None:
    """For the drafts that run in the other loop."""
    if assistant_cache is not None:
        raise ValueError(f"`assistant_cache` {NEEDS_PLAIN_DRAFT}.")
    if generation_config.assistant_overlap:
        warn_takes_turns(f"overlap {NEEDS_PLAIN_DRAFT}")


class LeanLoop:
    def __init__(self, decoding: Decoding, generator: Any, synced_gpus: bool, assistant_cache: Any) -> None:
        """`generator` is upstream's `AssistedCandidateGenerator`, which has the draft and the heuristic schedules."""
        self.decoding, self.generator, self.draft = decoding, generator, generator.draft
        self.model, self.settings = decoding.target.model, generator.assistant_generation_config
        self.synced_gpus, self.assistant_cache = synced_gpus, assistant_cache
        self.rank_groups = ranks.groups_of(self.model, synced_gpus)

        overlaps = self.settings.assistant_overlap
        if overlaps and (obstacle := obstacle_to_overlap(self.model, self.draft.model)):
            warn_takes_turns(obstacle)
            overlaps = False
        if assistant_cache is None:
            self.draft.use_static_cache(decoding.transcript.max_length, in_thread=overlaps)
        else:
            draft_cache.resume(self.draft.stepper, assistant_cache)

        is_measured = self.settings.num_assistant_tokens_schedule == "measured"
        self.measured = MeasuredSchedule(int(generator.num_assistant_tokens), overlaps) if is_measured else None
        self._adapts = self.settings.num_assistant_tokens_schedule != "constant" or hasattr(generator, "probs")
        self.returns_cache = decoding.config.return_dict_in_generate or decoding.target.is_users_cache
        self.overlap = Overlap(decoding, self.draft) if overlaps else None
        # To fill a ragged cache at the end takes a pass that other ranks would not join.
        may_be_ragged = not overlaps and not (synced_gpus and self.returns_cache)
        self.rows = (
            RaggedRows(decoding, self.draft) if may_be_ragged and can_run_ragged(decoding, self.draft) else None
        )

    def run(self) -> None:
        decoding, target, transcript = self.decoding, self.decoding.target, self.decoding.transcript
        device = target.ids.device
        with ExitStack() as cleanup:
            cleanup.enter_context(target)
            if self.assistant_cache is not None:
                cleanup.callback(lambda: draft_cache.release(self.draft.stepper, transcript.input_ids))
            if self.overlap:
                cleanup.callback(self.overlap.close)
            if self.rows and (self.returns_cache or self.assistant_cache is not None):
                cleanup.callback(self.rows.restore)
            while self.model._has_unfinished_sequences(transcript.is_done, self.synced_gpus, device):
                self._round()
        if self.overlap:
            self.overlap.raise_errors()
        if self.rows and self.returns_cache and target.seen < target.length:
            target.forward(1)  # over the pads of finished rows, which plain decoding's cache has too
        decoding.stats.draft_seconds = self.draft.seconds

    def _round(self) -> None:
        decoding, stats, draft = self.decoding, self.decoding.stats, self.draft
        count = self._count()
        if decoding.transcript.is_done:
            if not self.overlap:
                draft.propose(0)  # a sharded draft keeps pace with the other ranks'
            decoding.idle()
            return

        before = draft.steps, draft.seconds, stats.target_seconds
        min_confidence = self.settings.assistant_confidence_threshold
        if self.overlap:
            outputs, checked, stood = self.overlap.advance(count, min_confidence)
            accepted = [stood]
        else:
            checked = self._propose(count, min_confidence)
            outputs, accepted = self._take_turn(checked)

        if self.measured:
            steps, seconds = draft.steps - before[0], draft.seconds - before[1]
            drafted = count if self.overlap and steps else steps
            self.measured.update(
                drafted, checked, accepted, seconds * drafted / max(steps, 1), stats.target_seconds - before[2]
            )
        elif len(checked) and self._adapts:
            self.generator.note_confidences(checked)
            # Of the scores, it reads only how many there are.
            block = outputs.logits[:1, -1:].expand(-1, len(checked) + 1, -1)
            self.generator.update_candidate_strategy(decoding.target.ids, block, max(accepted))

    def _count(self) -> int:
        if not self.measured:
            return int(self.generator.num_assistant_tokens)
        # Each rank has a clock of its own.
        count = self.measured.most if self.decoding.transcript.is_done else self.measured.count()
        return ranks.smallest(count, self.rank_groups, self.model.device)

    def _propose(self, count: int, min_confidence: float) -> Proposal:
        room, measured = (self.rows or self.decoding).room(), self.measured
        if measured is None:
            return self.draft.propose(min(count, room), min_confidence)

        def is_enough(drafted: int, confidences: list[float]) -> bool:
            return drafted >= count and not measured.is_sure(confidences)

        return self.draft.propose(min(measured.most, room), min_confidence, is_enough, waits=True)

    def _take_turn(self, proposal: Proposal) -> tuple[Any, list[int]]:
        if self.rows:
            with self.decoding.stats.timing("target_seconds"):
                return self.rows.advance(proposal)
        outputs, accepted = self.decoding.advance(proposal)
        self.draft.follow(self.decoding.transcript.input_ids)
        return outputs, [accepted]
