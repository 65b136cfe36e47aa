"""Decides, before the first pass, what a call will run. For each "no" it keeps the reason and the cure."""

import sys
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from ...placement import cpu_linear
from ...placement.choices import CPU_KERNEL, REPLAY
from ...placement.module_views import unwrapped
from ...placement.refusals import NO_CURE_NEEDED, No
from ..configuration_utils import GenerationConfig
from . import extensions, ranks
from .capabilities.blocks import obstacle_to_blocks
from .capabilities.model_names import Quirk, has_quirk
from .graphs.obstacles import DRAFT_REPLAY, NO_STATIC_CACHE, cache_obstacle, obstacle
from .proposers.draft_runners import asks_to_be_compiled, empty_cache
from .rules.processors import LENGTH_FREE, STATELESS, all_of
from .runners.inputs import Inputs
from .runners.limits import Limits
from .runners.rows import obstacle_to_shifting
from .runners.step_outputs import recorded_states
from .runners.target import returns_cache
from .settings import DraftSettings, draft_settings
from .types import Call, DraftKind
from .validation import require_croppable


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel

# Where processors are called for each length in the batch, a row leads by no more, which bounds their calls.
SHORT_LEAD = 8
KINDS_WITH_A_MODEL = (DraftKind.MODEL, DraftKind.EARLY_EXIT, DraftKind.OTHER_TOKENIZER)
A_PLAIN_DRAFT = "an `assistant_model` that shares the target's tokenizer and reads none of its states"


class Feature(Enum):
    DRAFT = "draft"
    LOOKUP = "lookup"
    TARGET_REPLAY = REPLAY
    DRAFT_REPLAY = DRAFT_REPLAY
    OVERLAP = "overlap"
    RAGGED_ROWS = "rows that advance on their own"
    TARGET_KERNEL = CPU_KERNEL
    DRAFT_KERNEL = "CPU kernel of the draft"


@dataclass(frozen=True)
class DecodePlan:
    kind: DraftKind
    # The model that drafts, without a wrapper. For early exit that is the target.
    draft_model: "PreTrainedModel | None"
    settings: DraftSettings
    # For each feature that the call asks for or could use: why not, or None if it runs
    decisions: dict[Feature, No | None]
    # By how many tokens a row may run ahead of the slowest
    max_lead: int = 0
    # Whether a generator is the user's, and so is called in every round
    is_users_generator: bool = False
    compiles_draft: bool = False

    def uses(self, feature: Feature) -> bool:
        return feature in self.decisions and self.decisions[feature] is None


def plan_plain_call(call: Call) -> DecodePlan:
    """For a call with no draft, which asks for replay."""
    decisions = {Feature.TARGET_REPLAY: _against_target_replay(call)}
    return DecodePlan(DraftKind.NONE, None, draft_settings(GenerationConfig(), None), decisions)


def plan_call(call: Call) -> DecodePlan | None:
    """For a call with a draft. None if it patches upstream's internals, and so belongs in upstream's own loop."""
    no_draft = obstacle_to_blocks(call.model)
    if no_draft is None and extensions.patches_internals(call):
        return None
    is_users = extensions.has_own_generator(call)
    kind = DraftKind.GENERATOR if is_users else extensions.KINDS[extensions.generator_name(call)]
    _refuse_what_cannot_run(call, kind)

    decisions: dict[Feature, No | None] = {Feature.DRAFT: no_draft}
    draft = call.model if kind is DraftKind.EARLY_EXIT else call.draft_model
    draft = None if draft is None or kind is DraftKind.LOOKUP else unwrapped(draft)
    if getattr(call.config, "use_cuda_graph", None):  # an old pickle lacks it
        decisions[Feature.TARGET_REPLAY] = _against_target_replay(call)
        if no_draft is None and kind is not DraftKind.LOOKUP:
            decisions[Feature.DRAFT_REPLAY] = _against_draft_replay(kind, draft)
    is_replayed = any(decisions.get(side, True) is None for side in (Feature.TARGET_REPLAY, Feature.DRAFT_REPLAY))

    # An ensemble's text depends on what is drafted, so there nothing is left to a schedule of ours.
    may_adapt = kind in KINDS_WITH_A_MODEL and call.config.assistant_ensemble_weight is None
    settings = draft_settings(call.config, draft, may_adapt, is_replayed and not is_users)
    decisions[Feature.TARGET_KERNEL] = _against_a_kernel(cpu_linear.obstacle_to_fast_linear(call.model))
    if no_draft is not None:
        return DecodePlan(DraftKind.NONE, None, settings, decisions)

    if settings.overlap:
        decisions[Feature.OVERLAP] = _against_overlap(call, kind, draft)
    overlaps = decisions.get(Feature.OVERLAP, True) is None
    if settings.lookup_tokens and kind is not DraftKind.GENERATOR:
        decisions[Feature.LOOKUP] = No("the draft is ahead of the text", "Leave overlap off") if overlaps else None

    compiles_draft = False
    if draft is not None and kind in KINDS_WITH_A_MODEL:
        replays_draft = decisions.get(Feature.DRAFT_REPLAY, True) is None
        compiles_draft = kind is DraftKind.MODEL and not replays_draft and asks_to_be_compiled(draft)
        decisions[Feature.DRAFT_KERNEL] = _against_the_drafts_kernel(call, kind, draft, compiles_draft)

    max_lead = 0
    if len(call.input_ids) > 1:
        no_ragged_rows = _against_ragged_rows(call, draft, overlaps, compiles_draft, decisions)
        decisions[Feature.RAGGED_ROWS] = no_ragged_rows
        if no_ragged_rows is None:
            max_lead = sys.maxsize if all_of(LENGTH_FREE, call.processors) else SHORT_LEAD
    return DecodePlan(kind, draft, settings, decisions, max_lead, is_users, compiles_draft)


def _refuse_what_cannot_run(call: Call, kind: DraftKind) -> None:
    config = call.config
    require_croppable(call.model_kwargs.get("cache"))
    if len(call.input_ids) > 1 and kind not in (DraftKind.MODEL, DraftKind.LOOKUP):
        raise ValueError(
            f"assisted generate is only supported for batch_size = 1 here: a batch needs lookup, or {A_PLAIN_DRAFT}."
        )
    if call.draft_cache is not None and kind is not DraftKind.MODEL:
        raise ValueError(f"`assistant_cache` needs {A_PLAIN_DRAFT}.")
    if config.prompt_lookup_num_tokens and config.assistant_ensemble_weight is not None:
        raise ValueError(
            "Setting `assistant_ensemble_weight` requires candidate logits from the assistant model. It is not "
            "supported with prompt lookup decoding."
        )
    if kind is DraftKind.LOOKUP and (config.prompt_lookup_num_tokens < 1 or (config.max_matching_ngram_size or 1) < 1):
        raise ValueError("`prompt_lookup_num_tokens` and `max_matching_ngram_size` must be 1 or more.")


def _against_target_replay(call: Call) -> No | None:
    if no := obstacle(call.model):
        return no
    if call.synced_gpus:
        return No("its steps are synchronized with other ranks", "Leave `synced_gpus` off")
    if call.config.output_attentions:
        return No("`output_attentions` would show the unused places of a static cache", "Leave that off")
    if has_quirk(call.model, Quirk.NO_BLOCK_STEPS):
        return NO_STATIC_CACHE
    if reason := cache_obstacle(call.model_kwargs.get("cache")):
        return No(reason, "Use the default cache, or pass `use_cuda_graph=False`")
    return None


def _against_draft_replay(kind: DraftKind, draft: "PreTrainedModel | None") -> No | None:
    if kind is DraftKind.GENERATOR or draft is None:
        return No("a candidate generator is not replayed, only the target", "Use a plain draft model")
    return obstacle(draft)


def _against_overlap(call: Call, kind: DraftKind, draft: "PreTrainedModel | None") -> No | None:
    if kind is not DraftKind.MODEL or draft is None:
        return No(f"overlap needs {A_PLAIN_DRAFT}", "Leave it out")
    if not set(call.model.modules()).isdisjoint(draft.modules()):
        return No("it shares modules with the target", "Give the draft modules of its own")
    if ranks.is_spread(draft):
        return No("it is spread over ranks, whose collectives must come in one order", "Keep it whole on each rank")
    return None


def _against_a_kernel(reason: str | None) -> No | None:
    return None if reason is None else No(reason, NO_CURE_NEEDED)


def _against_the_drafts_kernel(call: Call, kind: DraftKind, draft: "PreTrainedModel", is_compiled: bool) -> No | None:
    if call.config.assistant_ensemble_weight is not None:
        return _against_a_kernel("an ensemble's text depends on the draft's rounding")
    if kind is DraftKind.EARLY_EXIT:
        return _against_a_kernel("its weights are the target's")
    if is_compiled:
        return _against_a_kernel("it is compiled")
    return _against_a_kernel(cpu_linear.obstacle_to_half_weights(draft))


def _against_ragged_rows(
    call: Call,
    draft: "PreTrainedModel | None",
    overlaps: bool,
    compiles_draft: bool,
    decisions: dict[Feature, No | None],
) -> No | None:
    """Without them, all rows of a batch keep only what the slowest accepts."""
    config = call.config
    records_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
    if records_scores or recorded_states(call):
        return No("scores or states are recorded for all rows together", "Do not ask for them")
    if not all_of(STATELESS, call.processors):
        return No("a logits processor may hold state, and is called for all rows together", "Leave it out")
    if overlaps:
        return No("overlap drafts on for all rows together", "Leave overlap off")
    if call.synced_gpus and returns_cache(call):
        return No("to fill the cache at the end takes a pass that other ranks would not join", "Do not ask for it")

    ids = call.input_ids
    inputs = Inputs(call.model, call.model_kwargs, ids.shape[1], config)
    limits = Limits(call.model.config, inputs)
    if limits.rescale_between(ids.shape[1], call.max_length):
        return No("RoPE rescales for all rows at once", "End the call before that length")
    if not limits.has_positions_for(call.max_length):
        return No("a row that is ahead could be fed past the model's positions", "End the call within them")
    is_replayed = decisions.get(Feature.TARGET_REPLAY, True) is None
    if reason := obstacle_to_shifting(call.model, inputs, ids, is_replayed):
        return No(f"the target {reason}", "Use smaller batches")
    if draft is None:
        return None

    if compiles_draft:
        return No("the draft has a static cache", "Do not compile it")
    cache = call.draft_cache if call.draft_cache is not None else empty_cache(draft, draft.config.is_encoder_decoder)
    inputs = Inputs(draft, {"cache": cache}, ids.shape[1], GenerationConfig())
    is_replayed = decisions.get(Feature.DRAFT_REPLAY, True) is None
    if reason := obstacle_to_shifting(draft, inputs, ids, is_replayed):
        return No(f"the draft {reason}", "Use another draft, or smaller batches")
    return None
