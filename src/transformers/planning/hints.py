"""Tells a user of "auto" what "planned" would gain."""

from typing import TYPE_CHECKING, Any

from ..placement.blocks import OFFLOADED
from ..placement.expert_cache.attachment import caches_in
from ..placement.offload.pinned import is_pinned
from ..utils import logging


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel

logger = logging.get_logger(__name__)

LEAST_GAIN = 1.1


def hint_at_planned(model: "PreTrainedModel", strategy: str, max_memory: Any, offload_folder: Any) -> None:
    """For a model that `strategy` has just placed. Only one that offloads from a GPU pays for a plan."""
    places = set((vars(model).get("hf_device_map") or {}).values())
    if places.isdisjoint(OFFLOADED) or model.device.type != "cuda" or not model.can_generate():
        return
    try:
        now, planned = _modelled_speeds(model, max_memory, offload_folder)
    except Exception as error:  # the model has loaded, and a hint is no reason to take it away
        logger.info(f'The gain of `device_map="planned"` is not known: {error}')
        return
    if planned >= LEAST_GAIN * now:
        logger.warning(
            f'`device_map="{strategy}"` has offloaded weights. Pass `device_map="planned"`, which is modelled to '
            f"decode {planned / now:.1f} times as fast: {planned:,.1f} tokens/s against {now:,.1f}."
        )


def _modelled_speeds(model: "PreTrainedModel", max_memory: Any, offload_folder: Any) -> tuple[float, float]:
    """In tokens a second: as the model is placed, and as it would be planned."""
    from .checked import budgets_here, default_length
    from .planner import plan_placement
    from .speeds import modelled_speed

    budgets = budgets_here(max_memory, offload_folder, [model])
    length = default_length(model.config)
    planned = plan_placement(model, None, budgets, max_length=length).to_dict()
    now = plan_placement(
        model,
        None,
        budgets,
        max_length=1,  # which is quick, and changes no byte that a token fetches
        device_map=model.hf_device_map,
        offload_pinned=any(map(is_pinned, model.parameters())),
        expert_cache=sum(cache.held_bytes for cache in caches_in(model).values()) or None,
    ).to_dict()
    layers = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", 1)
    return modelled_speed(now, layers), modelled_speed(planned, layers)
