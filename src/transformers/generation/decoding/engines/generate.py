"""The loop of `generate()` with a draft, or with replay. `_round` is the whole algorithm."""

from dataclasses import replace
from time import perf_counter

from torch import Tensor

from ....placement.call_record import current_record
from ....utils import ModelOutput
from ...drafting.stats import DraftStats
from ...streamer_guard import not_hiding
from .. import ranks
from ..plan import DecodePlan, Feature
from ..rules.acceptance import draw_the_same_noise, own_noise
from ..rules.schedules import FixedSchedule
from ..runners.step_outputs import StepOutputs, recorded_states
from ..types import Call, DraftKind, Quota, RoundReport
from .assembly import build_proposer, build_schedule, build_target
from .transcript import Transcript
from .verifier import Verifier


class GenerateEngine:
    def __init__(self, call: Call, plan: DecodePlan) -> None:
        self._call = call
        self._plan = plan
        self._stats = DraftStats()
        self._states = StepOutputs(recorded_states(call))
        self._transcript = Transcript(call, plan.max_lead)
        self._target = build_target(call, plan)
        self._proposer = build_proposer(call, plan, self._target, self._transcript.input_ids)
        self._schedule = build_schedule(call, plan, self._proposer)

        device = call.input_ids.device
        needs_own_noise = call.config.do_sample and draw_the_same_noise(self._proposer.device, device)
        self._verifier = Verifier(call, self._transcript, own_noise(device, device) if needs_own_noise else None)
        # Each rank has a clock of its own, and so could choose otherwise.
        reads_the_clock = plan.kind is not DraftKind.NONE and plan.settings.schedule == "measured"
        self._rank_groups = ranks.groups_of(call.model, call.synced_gpus) if reads_the_clock else []

    def run(self) -> Tensor | ModelOutput:
        """Returns what `generate()` does."""
        call = self._call
        try:
            self._proposer.begin(self._transcript.requests)
            while call.model._has_unfinished_sequences(
                self._transcript.is_done, call.synced_gpus, call.input_ids.device
            ):
                if self._transcript.is_done:
                    self._idle()
                else:
                    self._round()
        except BaseException as error:
            self._close(error)
            raise
        self._close(None)

        if call.streamer is not None:
            call.streamer.end()
        self._remember_length()
        record = current_record()
        record.drafted = self._stats.drafted
        record.accepted = self._stats.accepted
        return self._output() if call.config.return_dict_in_generate else self._transcript.input_ids()

    def _round(self) -> None:
        target = self._target
        proposer = self._proposer
        transcript = self._transcript
        began = perf_counter()
        length_before = transcript.length
        clock_before = replace(proposer.clock)

        # Propose
        room_in_text = transcript.room()
        room = min(room_in_text, target.room())
        quota = self._agreed_with_other_ranks(self._schedule.quota(proposer.lookup_chances()))
        proposal = proposer.propose(quota, room)
        if any(transcript.finished):
            proposal = replace(proposal, tokens=transcript.padded(proposal.tokens))

        # Score and verify
        scoring_began = perf_counter() - proposer.seconds_waited_for
        outputs = target.score(proposal.tokens, **proposer.target_overrides())
        verdict = self._verifier.verify(proposal, outputs.logits, target.text)

        # Keep what was accepted
        self._states.record(outputs, proposal.width, kept=transcript.length - length_before)
        target.keep(verdict.lengths, verdict.last_tokens)
        scoring_seconds = perf_counter() - proposer.seconds_waited_for - scoring_began
        self._stats.count_round(verdict.drafted, verdict.accepted, scoring_seconds)
        proposer.accept(verdict, outputs)

        # Learn from it
        overlaps = self._plan.uses(Feature.OVERLAP)
        draft_seconds = proposer.clock.seconds - clock_before.seconds
        report = RoundReport(
            quota,
            verdict.drafted,
            verdict.accepted,
            # With overlap, how far an abandoned draft got depends on timing, which must not change what follows.
            was_drafted=bool(verdict.checked if overlaps else proposer.clock.steps > clock_before.steps),
            fed=quota.model_tokens if overlaps else proposal.width,
            confidences=tuple(proposal.confidences),
            was_held=room == 0 < room_in_text or (overlaps and not verdict.checked),
            draft_steps=proposer.clock.steps - clock_before.steps,
            draft_seconds=draft_seconds,
            target_seconds=perf_counter() - began - (0.0 if overlaps else draft_seconds),
        )
        self._schedule.update(report)

    def _idle(self) -> None:
        """In place of a round, on a rank that is done while others are not."""
        unlimited = self._transcript.max_length
        self._agreed_with_other_ranks(Quota(unlimited, unlimited))
        self._proposer.idle()
        self._target.idle()

    def _agreed_with_other_ranks(self, quota: Quota) -> Quota:
        if not self._rank_groups:
            return quota
        counts = [quota.model_tokens, quota.lookup_tokens]
        model_tokens, lookup_tokens = ranks.smallest(counts, self._rank_groups, self._call.model.device)
        return Quota(model_tokens, lookup_tokens, quota.min_confidence)

    def _close(self, error: BaseException | None) -> None:
        with not_hiding(error):
            text = self._transcript.input_ids()[:, : self._transcript.delivered]
            try:
                self._proposer.end(text)
            finally:
                self._target.close(text, is_done=error is None)
        self._stats.draft_seconds = self._proposer.clock.seconds

    def _remember_length(self) -> None:
        plan = self._plan
        if plan.settings.remembers_length and plan.draft_model is not None and plan.kind is not DraftKind.GENERATOR:
            assert isinstance(self._schedule, FixedSchedule)
            plan.draft_model.generation_config.num_assistant_tokens = self._schedule.length

    def _output(self) -> ModelOutput:
        from ...utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

        config = self._call.config
        fields = {"cache": self._target.cache, **self._transcript.recorded, **self._states.recorded}
        output_class = GenerateDecoderOnlyOutput
        if self._call.model.config.is_encoder_decoder:
            output_class = GenerateEncoderDecoderOutput
            encoded = self._call.model_kwargs["encoder_outputs"]
            fields["encoder_attentions"] = encoded.get("attentions") if config.output_attentions else None
            fields["encoder_hidden_states"] = encoded.get("hidden_states") if config.output_hidden_states else None
        output = output_class(sequences=self._transcript.input_ids(), **fields)
        # Not a field: those have fixed places in `to_tuple()`, and are all taken to be tensors or caches.
        if Feature.DRAFT in self._plan.decisions:
            output.draft_stats = self._stats
        return output
