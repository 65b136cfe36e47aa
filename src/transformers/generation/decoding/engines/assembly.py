"""Builds the parts that a plan names. It decides nothing."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ....placement import cpu_linear
from ....placement.hooks import compute_devices
from ....placement.module_views import view_with_first_layers
from ....utils import is_sklearn_available
from ...logits_process import LogitsProcessorList
from ..capabilities.positions import position_limits, replayable_positions
from ..capabilities.speed import speed_of
from ..capabilities.vocabulary import placeholder_ids
from ..graphs.graph_cache import graph_cache_of
from ..graphs.session import Replay
from ..plan import KINDS_WITH_A_MODEL, DecodePlan, Feature
from ..proposers.adapter import GeneratorAdapter
from ..proposers.base import DraftModelProposer, NoDraft, Proposer
from ..proposers.draft import Choosing, Draft, own_ids
from ..proposers.draft_inputs import prompt_inputs
from ..proposers.draft_runners import DraftRunners
from ..proposers.lookup import Lookup
from ..proposers.model import ModelProposer
from ..proposers.other_tokenizer import SharedTokens, ThroughText, TokenByToken
from ..proposers.overlap import Overlap
from ..rules.acceptance import draw_the_same_noise, own_noise
from ..rules.adaptive import AdaptiveSchedule
from ..rules.costs import Costs, MeasuredCosts, ModelledCosts
from ..rules.processors import ROW_WISE, for_draft
from ..rules.schedules import FixedSchedule, Schedule
from ..runners.runner import Kernel
from ..runners.target import Target
from ..types import Call, DraftKind


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel

# Each length of a block needs a graph of its own, and one pass of Python in each call.
REPLAYED_LENGTHS = (1, 3, 7, 15, 31)
# A graph is recorded and checked in the first passes of its length.
PASSES_BEFORE_REPLAY = 4


def build_target(call: Call, plan: DecodePlan) -> Target:
    replay = _replay(call, call.model, call.model, "target") if plan.uses(Feature.TARGET_REPLAY) else None
    return Target(call, plan.kind is not DraftKind.NONE, replay, _target_kernel(call, plan))


def build_proposer(call: Call, plan: DecodePlan, target: Target, text: Callable[[], Tensor]) -> Proposer:
    """`text` gives the final tokens."""
    if plan.kind is DraftKind.NONE:
        return NoDraft(call.input_ids)
    if plan.kind is DraftKind.GENERATOR:
        return _adapter(call, plan, target, text)
    if plan.uses(Feature.OVERLAP):
        return _overlap(call, plan)

    model = _draft_model_proposer(call, plan, text) if plan.kind in KINDS_WITH_A_MODEL else None
    if model is not None and not plan.uses(Feature.LOOKUP):
        return model
    lengths = _lengths_up_to(plan.settings.lookup_tokens, plan)
    rows_advance_alone = plan.max_lead > 0 or len(call.input_ids) == 1
    return Lookup(lengths, call.vocab_size, rows_advance_alone, model, placeholder_ids(call.model.config))


def build_schedule(call: Call, plan: DecodePlan, proposer: Proposer) -> Schedule:
    settings = plan.settings
    if plan.kind is DraftKind.NONE:
        return FixedSchedule(0)
    if plan.is_users_generator:  # which keeps to a schedule of its own
        return FixedSchedule(sys.maxsize)

    length = 0 if plan.kind is DraftKind.LOOKUP else settings.length
    block = proposer.block_length if isinstance(proposer, GeneratorAdapter) else None
    if not settings.is_adaptive or (plan.kind is DraftKind.GENERATOR and settings.schedule != "measured"):
        has_a_model = plan.kind in KINDS_WITH_A_MODEL
        return FixedSchedule(
            block or length,
            settings.min_confidence,
            is_heuristic=has_a_model and settings.schedule.startswith("heuristic"),
            fits_threshold=plan.kind is DraftKind.MODEL and is_sklearn_available(),
        )

    is_replayed = plan.uses(Feature.TARGET_REPLAY) or plan.uses(Feature.DRAFT_REPLAY)
    if settings.schedule == "measured":
        costs: Costs = MeasuredCosts(PASSES_BEFORE_REPLAY if is_replayed else 2, drafts_at_once=block is not None)
    else:
        costs = _modelled_costs(call, plan)
    lengths = _lengths_up_to(block or length, plan)
    return AdaptiveSchedule(costs, lengths, settings.min_confidence, plan.uses(Feature.OVERLAP))


def _lengths_up_to(most: int, plan: DecodePlan) -> list[int]:
    if not plan.uses(Feature.TARGET_REPLAY):
        return list(range(1, most + 1))
    return [length for length in REPLAYED_LENGTHS if length <= most]


def _modelled_costs(call: Call, plan: DecodePlan) -> ModelledCosts:
    rows = len(call.input_ids)
    target = speed_of(call.model, plan.uses(Feature.TARGET_REPLAY))
    if plan.draft_model is None:
        return ModelledCosts(lambda drafted: target.seconds(rows * (drafted + 1)), 0.0)

    layers = call.config.assistant_early_exit if plan.kind is DraftKind.EARLY_EXIT else None
    bytes_share = 0.5 if plan.uses(Feature.DRAFT_KERNEL) else 1.0
    step = speed_of(plan.draft_model, plan.uses(Feature.DRAFT_REPLAY), layers, bytes_share).seconds(rows)
    # On one device the two sides take turns, although they have a thread each.
    takes_turns = plan.uses(Feature.OVERLAP) and plan.draft_model.device in compute_devices(call.model)
    step_in_pass = step if takes_turns else 0.0
    return ModelledCosts(lambda drafted: target.seconds(rows * (drafted + 1)) + drafted * step_in_pass, step)


def _target_kernel(call: Call, plan: DecodePlan) -> Kernel | None:
    is_needed = plan.uses(Feature.TARGET_KERNEL) and not cpu_linear.has_planned_kernel(call.model)
    return cpu_linear.with_fast_linear if is_needed else None


def _replay(call: Call, model: "PreTrainedModel", owner: "PreTrainedModel", role: str) -> Replay:
    """`owner` keeps the graphs. For early exit, `model` is a view of it that lasts for one call."""
    positions = min(replayable_positions(model.config), default=sys.maxsize)
    return Replay(model, graph_cache_of(owner, role), positions, call.max_length)


def _adapter(call: Call, plan: DecodePlan, target: Target, text: Callable[[], Tensor]) -> GeneratorAdapter:
    generator = call.model._get_candidate_generator(
        generation_config=call.config,
        input_ids=call.input_ids,
        inputs_tensor=call.inputs_tensor,
        assistant_model=call.draft_model,
        logits_processor=for_draft(call.processors),
        target_tokenizer=call.tokenizer,
        assistant_tokenizer=call.draft_tokenizer,
        model_kwargs=call.model_kwargs,
    )
    return GeneratorAdapter(generator, plan.settings, not plan.is_users_generator, target, text)


def _overlap(call: Call, plan: DecodePlan) -> Overlap:
    assert plan.draft_model is not None
    device = plan.draft_model.device
    noise = own_noise(device, call.input_ids.device) if call.config.do_sample else None
    draft = _draft(call, plan, call.input_ids, _choosing(call, noise))
    devices = [*compute_devices(plan.draft_model) | {call.input_ids.device}, device]
    return Overlap(draft, devices, call.max_length, noise.initial_seed() if noise else 0, plan.compiles_draft)


def _draft_model_proposer(call: Call, plan: DecodePlan, text: Callable[[], Tensor]) -> DraftModelProposer:
    assert plan.draft_model is not None
    device = plan.draft_model.device
    noise = None
    if call.config.do_sample and draw_the_same_noise(device, call.input_ids.device):
        noise = own_noise(device, call.input_ids.device)
    if plan.kind is not DraftKind.OTHER_TOKENIZER:
        draft = _draft(call, plan, call.input_ids, _choosing(call, noise))
        return ModelProposer(draft, is_timed=plan.settings.schedule == "measured")

    # The target's ids and most of its processors mean nothing in the draft's vocabulary.
    assert call.draft_tokenizer is not None
    no_prompt = call.input_ids[:, :0]
    eos_tokens = _as_set(call.draft_tokenizer.eos_token_id)
    processors = for_draft(call.processors, ROW_WISE)
    if not call.config.do_sample:
        vocab_size = plan.draft_model.config.get_text_config(decoder=True).vocab_size
        choosing = Choosing(processors, vocab_size, eos_tokens, do_sample=False, keeps_scores=False, noise=None)
        return ThroughText(_draft(call, plan, no_prompt, choosing), call, plan.settings, text)
    shared = SharedTokens(call, device)
    processors = LogitsProcessorList([shared, *processors])
    choosing = Choosing(
        processors, shared.draft_vocab_size, eos_tokens, do_sample=True, keeps_scores=True, noise=noise
    )
    return TokenByToken(_draft(call, plan, no_prompt, choosing), call, plan.settings, shared)


def _choosing(call: Call, noise: torch.Generator | None) -> Choosing:
    """For a draft that shares the target's tokenizer."""
    config = call.config
    return Choosing(
        processors=for_draft(call.processors),
        vocab_size=call.vocab_size,
        eos_tokens=_as_set(config.eos_token_id),
        do_sample=bool(config.do_sample),
        keeps_scores=bool(config.do_sample) or config.assistant_ensemble_weight is not None,
        noise=noise,
    )


def _draft(call: Call, plan: DecodePlan, ids: Tensor, choosing: Choosing) -> Draft:
    owner = plan.draft_model
    assert owner is not None
    model = owner
    kernel = None
    if plan.kind is DraftKind.EARLY_EXIT:
        model = view_with_first_layers(owner, call.config.assistant_early_exit)
        kernel = _target_kernel(call, plan)
    elif plan.uses(Feature.DRAFT_KERNEL):
        model = cpu_linear.view_with_half_weights(owner)

    prompt = own_ids(model, ids)
    kwargs, config = prompt_inputs(call, model, prompt, shares_tokenizer=plan.kind is not DraftKind.OTHER_TOKENIZER)
    runners = DraftRunners(
        model,
        prompt,
        kwargs,
        config,
        max_length=min([call.max_length, *position_limits(model.config)]),
        users_cache=call.draft_cache,
        replay=_replay(call, model, owner, "draft") if plan.uses(Feature.DRAFT_REPLAY) else None,
        kernel=kernel,
        may_compile=plan.compiles_draft,
        runs_in_a_thread=plan.uses(Feature.OVERLAP),
    )
    return Draft(model, runners, choosing)


def _as_set(tokens: int | list[int] | Tensor | None) -> frozenset[int]:
    return frozenset() if tokens is None else frozenset(torch.as_tensor(tokens).flatten().tolist())
