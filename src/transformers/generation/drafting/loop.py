"""The loop of assisted decoding, for every kind of draft. `_round` is the whole algorithm."""

import sys
from time import perf_counter
from typing import Any

import torch

from ..streamer_guard import not_hiding
from . import ranks
from .acceptance import draw_the_same_noise, own_generator
from .proposers.choice import choose
from .replaying import replay_of_target
from .stats import DraftStats
from .target import Target
from .transcript import Transcript
from .verifier import Verifier


class DraftingLoop:
    def __init__(
        self, model: Any, ids: torch.Tensor, kwargs: dict, config: Any, rules: Any, streamer: Any, drafts: bool = True
    ) -> None:
        self.model, self.config, self.device, self.stats = model, config, ids.device, DraftStats()
        self.drafts = drafts
        self.target = Target(model, ids, kwargs, config, drafts)
        self.transcript = Transcript(ids, rules, config, streamer)

    def run(self, generator: Any, processors: Any, sampler: Any, synced_gpus: bool, draft_cache: Any = None) -> None:
        target, transcript = self.target, self.transcript
        self.verifier = Verifier(transcript, processors, self.config, sampler)
        if getattr(self.config, "use_cuda_graph", None) and generator is not None:
            target.replay = replay_of_target(self.model, target.cache, self.config, transcript.max_length, synced_gpus)
        self.proposer, self.schedule = choose(generator, target, transcript, self.config, draft_cache)
        self._rank_groups = ranks.groups_of(self.model, synced_gpus) if self.schedule.most < sys.maxsize else []
        try:
            if self.config.do_sample and draw_the_same_noise(self.proposer.device, self.device):
                self.verifier.generator = own_generator(self.device, self.device)
            # To fill a ragged cache at the end takes a pass that other ranks would not join.
            if self.proposer.follows_ragged_rows and not (synced_gpus and target.returns_cache):
                transcript.max_lead = self.verifier.max_lead() * target.takes_ragged_rows(transcript.max_length)
            while self.model._has_unfinished_sequences(transcript.is_done, synced_gpus, device=self.device):
                self._idle() if transcript.is_done else self._round()
        except BaseException as error:
            self._close(error)
            raise
        self._close(None)

    def _round(self) -> None:
        target, proposer, transcript = self.target, self.proposer, self.transcript
        began, length = perf_counter(), transcript.length
        steps, drafting = proposer.clock.steps, proposer.clock.seconds

        count = ranks.smallest(self.schedule.count(), self._rank_groups, self.model)  # each has a clock of its own
        proposal = proposer.propose(count, min(transcript.room(), target.room()))
        proposal.tokens = transcript.padded(proposal.tokens)

        scoring = perf_counter() - proposer.waited
        outputs = target.score(proposal.tokens, **proposer.target_overrides)
        verdict = self.verifier.verify(proposal, outputs.logits, target.text)
        target.outputs.record(outputs, len(proposal), transcript.length - length)
        target.keep(verdict.lengths, verdict.last_tokens)
        self.stats.count_round(verdict.checked, verdict.accepted, perf_counter() - proposer.waited - scoring)
        proposer.accept(verdict, outputs)

        steps, drafting = proposer.clock.steps - steps, proposer.clock.seconds - drafting
        seconds = perf_counter() - began - (0 if proposer.overlaps else drafting)
        self.schedule.update(count, proposal, verdict, drafting / steps if steps else None, seconds)

    def _idle(self) -> None:
        ranks.smallest(self.schedule.most, self._rank_groups, self.model)
        self.proposer.idle()
        self.target.idle()

    def _close(self, error: BaseException | None) -> None:
        with not_hiding(error):
            text = self.transcript.input_ids[:, : self.transcript.delivered]
            try:
                self.proposer.close(text)
            finally:
                self.target.close(text, is_done=error is None)
        self.stats.draft_seconds = self.proposer.clock.seconds

    def output(self, output_class: type) -> Any:
        fields = {"cache": self.target.cache, **self.transcript.recorded, **self.target.outputs.recorded}
        for name in ("attentions", "hidden_states") if self.model.config.is_encoder_decoder else ():
            if getattr(self.config, f"output_{name}"):
                fields[f"encoder_{name}"] = self.target.inputs.kwargs["encoder_outputs"].get(name)
        output = output_class(sequences=self.transcript.input_ids, **fields)
        # Not a field: those have fixed places in `to_tuple()`, and are all taken to be tensors or caches.
        if self.drafts:
            output.draft_stats = self.stats
        return output


def decode_replayed(
    model: Any, ids: torch.Tensor, processors: Any, rules: Any, config: Any, synced: bool, streamer: Any, kwargs: dict
) -> DraftingLoop | None:
    """Plain decoding as rounds without a draft, which do far less per token. None where nothing can be replayed."""
    cache, max_length = kwargs.get("cache"), rules.max_length or config.max_length
    if config.is_assistant or not (replay := replay_of_target(model, cache, config, max_length, synced)):
        return None
    loop = DraftingLoop(model, ids, kwargs, config, rules, streamer, drafts=False)
    loop.target.replay = replay
    loop.run(None, processors, None, synced)
    if streamer is not None:
        streamer.end()
    return loop
