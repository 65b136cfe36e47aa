"""The loop of assisted decoding for any of upstream's `CandidateGenerator`s."""

from dataclasses import dataclass
from typing import Any

from .decoding import Decoding
from .draft import Proposal


NEEDS_PLAIN_DRAFT = "needs an `assistant_model` that shares the target's tokenizer and reads none of its states"


@dataclass
class CandidateLoop:
    decoding: Decoding
    generator: Any
    synced_gpus: bool

    def run(self) -> None:
        decoding, generator, model = self.decoding, self.generator, self.decoding.target.model
        input_ids = decoding.transcript.input_ids
        if input_ids.shape[0] > 1:
            raise ValueError(
                f"assisted generate is only supported for batch_size = 1 here: a batch {NEEDS_PLAIN_DRAFT}."
            )
        outputs: Any = None
        n_matches = 0
        # A generator that reads the model's states needs them returned.
        overrides = generator.model_kwargs_overrides if generator.requires_model_outputs else {}
        overrides = {key: value for key, value in overrides.items() if decoding.target.kwargs.get(key) is not True}

        with decoding.target:
            while model._has_unfinished_sequences(
                decoding.transcript.is_done, self.synced_gpus, device=input_ids.device
            ):
                if decoding.transcript.is_done:
                    if not generator.requires_model_outputs:
                        generator.get_candidates(input_ids)
                    decoding.idle()
                    continue
                cur_len = input_ids.shape[1]

                room = decoding.room()
                if generator.requires_model_outputs:
                    decoding.target.settle()
                    candidate_input_ids, candidate_logits = generator.get_candidates(
                        input_ids,
                        model_kwargs=decoding.target.kwargs,
                        model_outputs=outputs,
                        is_first_iteration=outputs is None,
                        n_last_matches=n_matches,
                    )
                elif room == 0 and outputs is None:
                    candidate_input_ids, candidate_logits = input_ids, None
                else:
                    candidate_input_ids, candidate_logits = generator.get_candidates(input_ids)
                proposal = Proposal(candidate_input_ids[:, cur_len:], candidate_logits)[:room]

                outputs, n_matches = decoding.advance(proposal, **overrides)
                input_ids = decoding.transcript.input_ids

                if len(proposal) > 0:
                    new_logits = outputs.logits[:, -len(proposal) - 1 :]
                    generator.update_candidate_strategy(input_ids, new_logits, n_matches)
