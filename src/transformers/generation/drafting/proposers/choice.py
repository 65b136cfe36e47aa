"""Which proposer and which schedule a call gets."""

from typing import Any

from ....utils import logging
from ...decoding.graphs.obstacles import warn
from ...originals import is_untouched
from .. import ranks
from ..exact_blocks import obstacle_to_blocks
from ..proposal import NoDraft, Proposer
from ..replaying import replay_of_draft, suit_to_replay
from ..schedules import MeasuredSchedule, Schedule
from ..settings import draft_config
from ..target import Target
from ..transcript import Transcript
from .candidates import Candidates
from .draft import Draft
from .inner_call import is_steered
from .model import ModelProposer
from .overlap import Overlap


logger = logging.get_logger(__name__)

NEEDS = "needs an `assistant_model` that shares the target's tokenizer and reads none of its states"


def choose(generator: Any, target: Target, transcript: Transcript, config: Any, cache: Any) -> tuple[Proposer, Any]:
    """`cache` is the user's `assistant_cache`."""
    if generator is None:
        return NoDraft(target.ids), Schedule()
    settings = draft_config(config, getattr(generator, "assistant_model", target.model))
    draft: Any = getattr(generator, "draft", None)
    shares_tokenizer = isinstance(draft, Draft) and not hasattr(generator, "assistant_tokenizer")
    if shares_tokenizer:
        draft.vocab_size = target.model.config.get_text_config(decoder=True).vocab_size
    is_plain = shares_tokenizer and not hasattr(generator, "assistant_early_exit")
    if not is_plain and len(target.ids) > 1:
        raise ValueError(f"assisted generate is only supported for batch_size = 1 here: a batch {NEEDS}.")
    if not is_plain and cache is not None:
        raise ValueError(f"`assistant_cache` {NEEDS}.")
    if reason := obstacle_to_blocks(target.model):
        logger.warning_once(
            f"{type(target.model).__name__} decodes without the draft, which would change its text: {reason}."
        )
        return NoDraft(target.ids), Schedule()
    is_direct = is_plain and is_untouched(generator) and not is_steered(generator)

    if getattr(config, "use_cuda_graph", None) and isinstance(draft, Draft):
        owner = target.model if hasattr(generator, "assistant_early_exit") else draft.model
        draft.runner.replay = replay_of_draft(draft.model, owner, transcript.max_length)
    elif target.replay and generator.requires_model_outputs:
        warn(generator, "a draft that reads the target's states is not replayed, only the target")
    is_replayed = target.replay or (isinstance(draft, Draft) and draft.runner.replay)
    if is_replayed and is_untouched(generator) and hasattr(generator, "num_assistant_tokens"):
        suit_to_replay(generator, settings, config)

    obstacle = _obstacle_to_overlap(target.model, draft, is_plain, is_direct) if settings.assistant_overlap else ""
    if obstacle:
        logger.warning_once(f"`assistant_overlap` is ignored, and the draft takes turns with the target: {obstacle}.")
    overlaps = settings.assistant_overlap and not obstacle
    if is_plain:
        draft.set_cache(cache, transcript.max_length, in_thread=overlaps)

    schedule = Schedule()
    if settings.num_assistant_tokens_schedule == "measured":
        most = getattr(generator, "num_drafting_tokens", settings.num_assistant_tokens)
        schedule = MeasuredSchedule(int(most), overlaps, drafts_at_once=not hasattr(generator, "num_assistant_tokens"))
    if not is_direct:
        return Candidates(generator, target, transcript), schedule
    proposer = ModelProposer(generator, schedule, transcript)
    return Overlap(proposer, draft, transcript) if overlaps else proposer, schedule


def _obstacle_to_overlap(model: Any, draft: Any, is_plain: bool, is_direct: bool) -> str:
    if not is_direct:
        return "its candidate generator is patched" if is_plain else f"overlap {NEEDS}"
    if not set(model.modules()).isdisjoint(draft.model.modules()):
        return "it shares modules with the target"
    is_spread = ranks.is_sharded(draft.model) or getattr(draft.model, "_device_mesh", None) is not None
    return "it is spread over ranks, whose collectives must come in one order" if is_spread else ""
