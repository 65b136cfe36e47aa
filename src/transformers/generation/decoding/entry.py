"""The ways in from upstream's `generate()`. Each returns None for a call that upstream's own loop is to run."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...placement.call_record import current_record
from ...placement.direct_copies import check_pairs
from ...placement.refusals import No
from ...utils import ModelOutput, logging
from ..configuration_utils import GenerationConfig, GenerationMode
from ..originals import is_from_library, is_original
from .engines.generate import GenerateEngine
from .graphs import obstacles
from .plan import DecodePlan, Feature, plan_call, plan_plain_call
from .types import Call, DraftKind


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel

logger = logging.get_logger(__name__)

REPLAYED_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.ASSISTED_GENERATION)


def decode_with_draft(call: Call) -> Tensor | ModelOutput | None:
    if call.draft_model is not None:
        # A draft need not be a `PreTrainedModel`.
        check_pairs([call.input_ids.device, call.model.device, getattr(call.draft_model, "device", None)])
    plan = plan_call(call)
    if plan is None:
        _warn_of_what_upstreams_loop_lacks(call)
        return None
    _report_decisions(call, plan)
    return GenerateEngine(call, plan).run()


def decode_replayed(call: Call) -> Tensor | ModelOutput | None:
    """Plain decoding as rounds with no draft, which do far less per token."""
    if call.config.is_assistant:
        return None
    plan = plan_plain_call(call)
    _report_decisions(call, plan)
    return GenerateEngine(call, plan).run() if plan.uses(Feature.TARGET_REPLAY) else None


def check_replay(
    model: "PreTrainedModel", config: GenerationConfig, mode: GenerationMode, custom_generate: Any
) -> None:
    """Warns of the loops that never ask for a replay."""
    value = getattr(config, "use_cuda_graph", None)  # an old pickle lacks it
    if value not in (None, True, False):
        raise ValueError(f"`use_cuda_graph` must be True or False, but is {value!r}.")
    if not value:
        return
    if custom_generate is not None or (is_from_library(model._sample) and not is_original(model._sample)):
        no = No("the call has a decoding loop of its own", obstacles.LEAVE_IT_OFF)
        obstacles.step_aside(model, no, current_record())
    elif mode not in REPLAYED_MODES:
        name = "beams" if config.num_beams > 1 else mode.value
        no = No(f"only greedy and sampled decoding are replayed, not {name}", "Use one of those")
        obstacles.step_aside(model, no, current_record())


def _report_decisions(call: Call, plan: DecodePlan) -> None:
    """Records all, and warns of the refused features that the user has asked for."""
    record = current_record()
    record.decisions |= {feature.value: no for feature, no in plan.decisions.items()}
    name = type(call.model).__name__
    if no := plan.decisions.get(Feature.DRAFT):
        logger.warning_once(f"{name} decodes without the draft, which would change its text: {no}")
    if no := plan.decisions.get(Feature.TARGET_REPLAY):
        obstacles.step_aside(call.model, no, record)
    no = plan.decisions.get(Feature.DRAFT_REPLAY)
    if no and (plan.kind is not DraftKind.GENERATOR or plan.uses(Feature.TARGET_REPLAY)):
        obstacles.step_aside(plan.draft_model or call.draft_model or call.model, no, record)
    if no := plan.decisions.get(Feature.OVERLAP):
        logger.warning_once(f"`assistant_overlap` is ignored, and the draft takes turns with the target: {no}")
    if (no := plan.decisions.get(Feature.LOOKUP)) and call.config.prompt_lookup_num_tokens:
        logger.warning_once(f"`prompt_lookup_num_tokens` is ignored: {no}")


def _warn_of_what_upstreams_loop_lacks(call: Call) -> None:
    record = current_record()
    reason = "a candidate generator or `_speculative_sampling` is patched, so the call runs upstream's own loop"
    no = No(reason, "Remove the patch")
    record.decisions |= {Feature.DRAFT.value: None, Feature.TARGET_REPLAY.value: no}
    asked = {
        "assistant_cache": call.draft_cache is not None,
        "assistant_overlap": getattr(call.config, "assistant_overlap", None),
        "use_cuda_graph": getattr(call.config, "use_cuda_graph", None) and not record.replay_is_planned,
    }
    for name, is_asked in asked.items():
        if is_asked:
            logger.warning_once(f"`{name}` is ignored: {no}")
