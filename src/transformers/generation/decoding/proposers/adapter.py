"""A `CandidateGenerator` as a proposer: upstream's for MTP, DFlash and Gemma 4's assistant, or any of a user's."""

import copy
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ....utils import ModelOutput
from ...candidate_generator import AssistedCandidateGenerator, CandidateGenerator
from ..runners.step_outputs import at_positions, position_dim
from ..runners.target import Target
from ..settings import DraftSettings
from ..types import Proposal, Quota, Verdict
from .base import Proposer


class GeneratorAdapter(Proposer):
    """It serves one request."""

    def __init__(
        self,
        generator: CandidateGenerator,
        settings: DraftSettings,
        can_pause: bool,
        target: Target,
        text: Callable[[], Tensor],
    ) -> None:
        """Unless it `can_pause`, the generator is called in each round, as upstream's loop would."""
        super().__init__(_device_of(generator) or target.ids.device)
        self._generator = generator
        self._settings = settings
        self._can_pause = can_pause
        self._target = target
        self._text = text
        self._drafts_at_once = not hasattr(generator, "num_assistant_tokens")

        self._length = target.length
        self._fed = 0
        self._latest_outputs: ModelOutput | None = None
        # Since the generator's last call: the new tokens, and each pass's hidden states with the positions it kept
        self._new_tokens = 0
        self._unread: list[tuple[tuple[Tensor | None, ...], slice]] = []

    @property
    def block_length(self) -> int | None:
        """For a generator that drafts all its tokens in one pass."""
        return self._generator.num_drafting_tokens if self._drafts_at_once else None

    def target_overrides(self) -> dict[str, Any]:
        if not self._generator.requires_model_outputs:
            return {}
        # Where the call asks for all states, the generator's wish for some of them must not narrow that.
        overrides = self._generator.model_kwargs_overrides.items()
        return {name: value for name, value in overrides if self._target.inputs.kwargs.get(name) is not True}

    def propose(self, quota: Quota, room: int) -> Proposal:
        start = perf_counter()
        text = self._text()
        limit = min(quota.model_tokens, room)
        if self._can_pause and not limit:
            self._fed = 0
            return Proposal(text[:, :0])
        if self._can_pause and not self._drafts_at_once:
            self._generator.num_assistant_tokens = limit

        candidates, scores = self._generator.get_candidates(text, **self._states_of_target())
        proposal = Proposal(candidates[:, text.shape[1] :], scores).part(0, limit)
        self._fed = proposal.width
        self.clock.add(min(self._fed, 1) if self._drafts_at_once else self._fed, perf_counter() - start)
        return proposal

    def accept(self, verdict: Verdict, outputs: ModelOutput) -> None:
        kept = verdict.lengths[0] - self._length
        self._length = verdict.lengths[0]
        self._new_tokens += kept
        if self._generator.requires_model_outputs:
            rejected = self._fed - (kept - 1)
            self._latest_outputs = outputs
            self._unread.append((outputs.hidden_states, slice(-rejected or None)))
        self._generator.update_candidate_strategy(self._text(), verdict.scores.float(), kept - 1)

    def end(self, text: Tensor) -> None:
        generator = self._generator
        if self._settings.remembers_length and isinstance(generator, AssistedCandidateGenerator):
            generator.assistant_model.generation_config.num_assistant_tokens = generator.num_assistant_tokens

    def _states_of_target(self) -> dict[str, Any]:
        """After a pause, the passes since the generator's last call are handed over as one."""
        if not self._generator.requires_model_outputs:
            return {}
        outputs = self._latest_outputs
        if outputs is not None and len(self._unread) > 1:
            outputs = copy.copy(outputs)
            outputs.hidden_states = tuple(self._joined(outputs, layer) for layer in range(len(outputs.hidden_states)))
        states = {
            "model_kwargs": self._target.settled_kwargs(),
            "model_outputs": outputs,
            "n_last_matches": max(self._new_tokens - 1, 0),
            "is_first_iteration": outputs is None,
        }
        self._new_tokens = 0
        self._unread = []
        return states

    def _joined(self, outputs: ModelOutput, layer: int) -> Tensor | None:
        pieces = [
            at_positions(own, kept, outputs) for states, kept in self._unread if (own := states[layer]) is not None
        ]
        return torch.cat(pieces, position_dim(pieces[0], outputs)) if pieces else None


def _device_of(generator: CandidateGenerator) -> torch.device | None:
    for owner in (generator, getattr(generator, "assistant_model", None)):
        if owner is not None and hasattr(owner, "device"):
            return torch.device(owner.device)
    return None
