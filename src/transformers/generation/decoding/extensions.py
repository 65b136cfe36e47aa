"""How a user's program has changed upstream's assisted decoding, which decides whose code runs a call."""

from typing import TYPE_CHECKING

from .. import candidate_generator as upstream  # type: ignore[attr-defined]
from ..configuration_utils import GenerationConfig
from ..originals import has_original_methods, is_original
from .capabilities.model_names import Quirk, has_quirk
from .types import Call, DraftKind


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel

# By the name of the generator that upstream would make: the kind of draft that stands in for it
KINDS = {
    "AssistedCandidateGenerator": DraftKind.MODEL,
    "AssistedCandidateGeneratorDifferentTokenizers": DraftKind.OTHER_TOKENIZER,
    "UniversalSpeculativeDecodingGenerator": DraftKind.OTHER_TOKENIZER,
    "EarlyExitCandidateGenerator": DraftKind.EARLY_EXIT,
    "PromptLookupCandidateGenerator": DraftKind.LOOKUP,
    "MTPCandidateGenerator": DraftKind.GENERATOR,
    "DFlashTokenCandidateGenerator": DraftKind.GENERATOR,
    "SinglePositionMultiTokenCandidateGenerator": DraftKind.GENERATOR,
}


def generator_name(call: Call) -> str:
    """As upstream chooses, except that lookup goes before a draft model and not in its place."""
    config = call.config
    if config.assistant_early_exit is not None:
        return "EarlyExitCandidateGenerator"
    reads_states = _reading_generator(config, call.draft_model)
    if config.prompt_lookup_num_tokens is not None and (reads_states or call.draft_model is None):
        return "PromptLookupCandidateGenerator"
    if reads_states:
        return reads_states
    if call.tokenizer is None or call.draft_tokenizer is None:
        return "AssistedCandidateGenerator"
    if config.do_sample:
        return "UniversalSpeculativeDecodingGenerator"
    return "AssistedCandidateGeneratorDifferentTokenizers"


def patches_internals(call: Call) -> bool:
    """Whether a function has been replaced that only upstream's loop and generators would call."""
    from .. import utils  # type: ignore[attr-defined]

    if call.config.do_sample and not is_original(utils._speculative_sampling):
        return True
    return not has_original_methods(getattr(upstream, generator_name(call)))


def has_own_generator(call: Call) -> bool:
    """Whether the model makes its generator itself, or upstream's code would find another class under the name."""
    from .. import utils  # type: ignore[attr-defined]

    name = generator_name(call)
    return not is_original(call.model._get_candidate_generator) or getattr(utils, name) is not getattr(upstream, name)


def _reading_generator(config: GenerationConfig, draft: "PreTrainedModel | None") -> str | None:
    """The name of one that reads the target's states, if the call has such a draft."""
    if config.use_mtp:
        return "MTPCandidateGenerator"
    if draft is not None and has_quirk(draft, Quirk.READS_THE_TARGETS_STATES):
        return "SinglePositionMultiTokenCandidateGenerator"
    if config.speculation_type == "dflash":
        return "DFlashTokenCandidateGenerator"
    return None
