"""Which fast paths a loaded model uses, and for each of the others the reason and the cure."""

from typing import TYPE_CHECKING, Any

from ..generation.decoding.capabilities.blocks import obstacle_to_blocks
from ..generation.decoding.graphs.obstacles import obstacle
from ..generation.decoding.plan import Feature
from ..placement import cpu_linear
from ..placement.blocks import OFFLOADED, entry_for, routed_experts_in
from ..placement.call_record import CallRecord
from ..placement.choices import CPU_KERNEL, EXPERT_CACHING, PACKED_WEIGHTS, PINNING, REPLAY, Choices, choices_of
from ..placement.cpu_packs import packs_of
from ..placement.expert_cache.attachment import caches_in
from ..placement.offload import pinning
from ..placement.refusals import NO_CURE_NEEDED, PLAN_IT, No
from .report_places import PINNED


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel

DRAFT = Feature.DRAFT.value


def fast_paths(
    model: "PreTrainedModel", rows: list[dict[str, Any]], record: CallRecord | None
) -> dict[str, No | None]:
    """By name: why it is off, or None. What the last call did goes before what a next one would do."""
    choices = choices_of(model) or Choices()
    places = {row["device"] for row in rows if row["modules"]}
    verdicts: dict[str, No | None] = {}
    if model.device.type == "cpu":
        verdicts[CPU_KERNEL] = _against_the_kernel(model, choices)
        verdicts[PACKED_WEIGHTS] = verdicts[CPU_KERNEL] or _against_packs(model, choices)
    else:
        verdicts[PINNING] = _against_pinning(model, choices, places)
        if routed_experts_in(model):
            verdicts[EXPERT_CACHING] = _against_a_cache(model, choices)
    if not model.can_generate():
        return verdicts

    verdicts[REPLAY] = _against_replay(model, choices)
    no_draft = No("the last call had none" if record else "no call has had one", "Pass a small `assistant_model`")
    verdicts[DRAFT] = obstacle_to_blocks(model) or no_draft
    if record is not None:
        is_on_cpu = CPU_KERNEL in verdicts
        verdicts |= {name: no for name, no in record.decisions.items() if is_on_cpu or CPU_KERNEL not in name}
        if verdicts[REPLAY] is None and not record.replayed_steps:
            verdicts[REPLAY] = No("the last call ended before a graph had passed its checks", NO_CURE_NEEDED)
    return verdicts


def _against_pinning(model: "PreTrainedModel", choices: Choices, places: set[Any]) -> No | None:
    if PINNED in places:
        return None
    if "cpu" in places:
        not_asked = No("hooks copy the weights in RAM for each pass", f"{PLAN_IT}, or pass `offload_pinned=True`")
        return pinning.failures.get(model) or choices.left_off.get(PINNING) or not_asked
    if "disk" in places:
        return No("the offloaded weights are on disk", "Quantize the model, or give it more RAM")
    return No("all weights are on GPUs", NO_CURE_NEEDED)


def _against_a_cache(model: "PreTrainedModel", choices: Choices) -> No | None:
    if caches_in(model):
        return None
    device_map = vars(model).get("hf_device_map") or {}
    entries = (entry_for(path, device_map) for path in routed_experts_in(model))
    if not any(entry is not None and device_map[entry] in OFFLOADED for entry in entries):
        return No("no experts are offloaded", NO_CURE_NEEDED)
    if choices_of(model) is None:
        return No("none was asked for", f"{PLAN_IT}, or pass `expert_cache`")
    no_gain = No(
        "the plan was told to have none, or has no room for one that would fetch less",
        "Leave `expert_cache` to the plan, and give it more GPU memory or RAM",
    )
    return choices.left_off.get(EXPERT_CACHING) or choices.left_off.get(PINNING) or no_gain


def _against_replay(model: "PreTrainedModel", choices: Choices) -> No | None:
    asked = getattr(model.generation_config, "use_cuda_graph", None)  # an old pickle lacks it
    if asked is None and REPLAY in choices.left_off:
        return choices.left_off[REPLAY]
    if no := obstacle(model):
        return no
    if asked or (asked is None and choices.use_cuda_graph):
        return None
    return No("it was not asked for", f"{PLAN_IT}, or pass `use_cuda_graph=True` to `generate()`")


def _against_the_kernel(model: "PreTrainedModel", choices: Choices) -> No | None:
    if reason := cpu_linear.obstacle_in_model(model):
        return No(reason, NO_CURE_NEEDED)
    if choices.cpu_kernel:
        return None
    return choices.left_off.get(CPU_KERNEL) or No("without a plan, only calls with a draft may use it", PLAN_IT)


def _against_packs(model: "PreTrainedModel", choices: Choices) -> No | None:
    packs = packs_of(model)
    if packs is None:
        return choices.left_off.get(PACKED_WEIGHTS) or No("the model was cast or copied since its plan", PLAN_IT)
    return None if packs.held_bytes else No("the weights change between calls", NO_CURE_NEEDED)
