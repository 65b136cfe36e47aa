"""Plans a target and its draft together."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from ..generation.configuration_utils import GenerationConfig
from ..placement.choices import PINNING, REPLAY
from ..placement.expert_cache.sizing import cache_size
from ..placement.parsed_map import DeviceMap
from ..placement.places import Place, in_order
from ..placement.planned_maps import PlannedMap
from ..placement.refusals import No
from ..placement.sizes import exact_size
from ..utils import requires_backends
from . import caching
from .arranging import Arrangement, Arranger, Budgets, first_that_fits
from .chunking import with_smaller_chunks
from .empty_model import parse_dtype
from .fast_paths import against_pinning, with_replay
from .footprint import Footprint
from .memory import budgets_from, gpus_in
from .packing import Packer
from .plan import PlacementPlan
from .reasons import notes_on, shortfall
from .recipes import Recipe, recipe_for
from .training import parse_training, refuse_in_training, require_trainable
from .workload import Workload


MAX_LENGTH = 4096


def plan_placement(
    name_or_path: Any,
    assistant: Any = None,
    max_memory: Mapping[Any, Any] | str | None = None,
    batch_size: int = 1,
    max_length: int = MAX_LENGTH,
    *,
    num_beams: int = 1,
    dtype: Any = None,
    quantization_config: Any = None,
    device_map: Mapping[str, Any] | None = None,
    prefill_chunk_size: int | None = None,
    use_cuda_graph: bool | None = None,
    offload_pinned: bool | None = None,
    expert_cache: int | str | None = None,
    training: Any = None,
    gradient_checkpointing: bool = False,
) -> PlacementPlan:
    """
    Plans where a model and its draft go, with room to generate. Only configs are read.

    Args:
        name_or_path (`str`, `os.PathLike` or [`PreTrainedModel`]):
            The model or a PEFT adapter, as for `from_pretrained`, or a loaded one, which is not changed.
        assistant (`str`, `os.PathLike` or [`PreTrainedModel`], *optional*):
            A draft model. It is kept whole, on a GPU of its own where one is spare.
        max_memory (`dict`, *optional*):
            The bytes that may be used on each device, such as `{0: "24GiB", "cpu": "64GiB"}`. The devices need not be
            on this machine. By default, the free memory here less a tenth.
        batch_size (`int`, *optional*, defaults to 1):
            The number of prompts in a call.
        max_length (`int`, *optional*, defaults to 4096):
            The most tokens in a row, with its prompt.
        num_beams (`int`, *optional*, defaults to 1):
            The rows for each prompt.
        dtype (`torch.dtype` or `str`, *optional*):
            What both models will be loaded in. By default, each config's own.
        quantization_config (`QuantizationConfigMixin`, *optional*):
            What the target will be loaded with.
        device_map (`dict`, *optional*):
            A map of your own for the target, to be explained in place of a planned one.
        prefill_chunk_size (`int`, *optional*):
            A long prompt is read in passes of this many tokens. By default it is read whole, unless its pass does not
            fit. A model that is loaded with the plan does that by itself.
        use_cuda_graph (`bool`, *optional*):
            Whether decoding steps are replayed, with room for the static cache and the graphs. By default they are,
            unless that room would push the model off the GPUs.
        offload_pinned (`bool`, *optional*):
            Whether the weights in RAM are pinned. By default they are.
        expert_cache (`int` or `str`, *optional*):
            The size of the cache of experts, or 0 for none. By default, a mixture that does not fit on the GPUs gets
            what is spare, if the RAM can hold its experts.
        training (`str` or `peft.LoraConfig`, *optional*):
            Leaves room for a step with AdamW, and not to generate. `"full"` trains all weights. `"lora"` trains the
            model's adapter, or else one of rank 16 on all linear layers.
        gradient_checkpointing (`bool`, *optional*, defaults to `False`):
            Whether you will train with it.

    Returns:
        A plan with `device_map` and `assistant_device_map` for `from_pretrained`. Print it to see the reasons.
    """
    requires_backends(plan_placement, ["accelerate"])
    given = _not_at_their_defaults(locals())
    step, adapter = parse_training(training, gradient_checkpointing)
    if step:
        refuse_in_training(
            assistant=assistant is not None,
            num_beams=num_beams != 1,
            prefill_chunk_size=prefill_chunk_size is not None,
            use_cuda_graph=bool(use_cuda_graph),
            offload_pinned=bool(offload_pinned),
            expert_cache=bool(cache_size(expert_cache)),
        )
        use_cuda_graph = offload_pinned = False
    elif isinstance(device_map, PlannedMap):
        carried = device_map.choices
        prefill_chunk_size = carried.prefill_chunk_size if prefill_chunk_size is None else prefill_chunk_size
        use_cuda_graph = carried.use_cuda_graph if use_cuda_graph is None else use_cuda_graph
        if offload_pinned is not False:
            offload_pinned = offload_pinned or carried.offload_pinned
            expert_cache = carried.expert_cache if expert_cache is None else expert_cache
    if offload_pinned is False and expert_cache is None:  # a cache would pin
        expert_cache = 0
    cache_bytes = cache_size(expert_cache)
    _require_count("batch_size", batch_size)
    _require_count("max_length", max_length)
    _require_count("num_beams", num_beams)
    if prefill_chunk_size is not None:
        _require_count("prefill_chunk_size", prefill_chunk_size)
    _require_switch("use_cuda_graph", use_cuda_graph)
    _require_switch("offload_pinned", offload_pinned)

    loaded = [model for model in (name_or_path, assistant) if isinstance(model, nn.Module)]
    budgets = budgets_from(max_memory, loaded)
    dtype = parse_dtype(dtype)
    trains_adapter = step is not None and step.kind == "lora"
    target = Footprint(
        name_or_path, dtype, quantization_config, budgets, adapter=adapter, needs_adapter=trains_adapter
    )
    if step:
        require_trainable(target, step)
    draft = None
    drafted_tokens = 0
    if assistant is not None:
        draft = Footprint(assistant, dtype, None, budgets)
        drafted_tokens = GenerationConfig._get_default_generation_params()["num_assistant_tokens"]

    on_gpu = bool(gpus_in(budgets))
    workload = Workload(
        batch_size=batch_size,
        max_length=max_length,
        num_beams=num_beams,
        block=drafted_tokens + 1,
        prefill_chunk_size=prefill_chunk_size,
        on_gpu=on_gpu,
        is_replayed=bool(use_cuda_graph) and on_gpu and num_beams == 1,
        training=step,
    )
    if device_map is not None:
        return _explain(target, draft, budgets, workload, device_map, cache_bytes, bool(offload_pinned))
    wishes = _Wishes(None if expert_cache is None else cache_bytes, offload_pinned, use_cuda_graph)
    if max_memory is not None:
        given["max_memory"] = {device: exact_size(budgets[device]) for device in in_order(budgets)}
    if dtype is not None:
        given["dtype"] = dtype
    recipe = recipe_for(target, draft, given, is_loaded=isinstance(name_or_path, nn.Module))
    return _plan(target, draft, budgets, workload, wishes, recipe)


def left_beside_draft(
    draft: Any, draft_map: Mapping[str, Any], budgets: Budgets, max_length: int, dtype: Any
) -> dict[Place, int]:
    """The budgets for a target whose draft the user has placed."""
    plan = plan_placement(draft, None, budgets, max_length=max_length, dtype=dtype, device_map=draft_map)
    free = plan.free()
    if min(free[device] for device in budgets) < 0:
        raise ValueError(f"The draft {draft} does not fit where `assistant_device` puts it.")
    return {device: free[device] for device in budgets}


class _Wishes(NamedTuple):
    """None leaves a choice to the planner."""

    expert_cache: int | None
    offload_pinned: bool | None
    use_cuda_graph: bool | None


def _not_at_their_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Of the settings of `plan_placement`."""
    parameters = list(inspect.signature(plan_placement).parameters.values())[2:]
    return {each.name: arguments[each.name] for each in parameters if arguments[each.name] != each.default}


def _require_switch(name: str, value: object) -> None:
    if value not in (True, False, None):
        raise ValueError(f"`{name}` must be True or False, but is {value!r}.")


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"`{name}` must be a whole number that is 1 or more, but is {value!r}.")


def _plan(
    target: Footprint, draft: Footprint | None, budgets: Budgets, workload: Workload, wishes: _Wishes, recipe: Recipe
) -> PlacementPlan:
    """Chooses the maps, and all that `wishes` leave open."""
    arranger = Arranger(target, draft)
    best = arranger.best(budgets, workload)
    if best is None:
        raise ValueError(shortfall(arranger, budgets, workload))

    left_off = {}
    may_pin = wishes.offload_pinned is not False
    expert_cache = wishes.expert_cache
    if not best.is_on_gpus and wishes.offload_pinned is None and not expert_cache and (no := against_pinning(target)):
        left_off[PINNING] = no
        may_pin = False
        expert_cache = 0

    if wishes.use_cuda_graph is None:
        replayed = with_replay(best, arranger, budgets, workload, may_pin)
        if isinstance(replayed, No):
            left_off[REPLAY] = replayed
        else:
            best = replayed
            workload = replace(workload, is_replayed=True)

    if expert_cache is None:
        best, expert_cache = caching.in_place_of_whole_layers(best, arranger, budgets)
    else:
        expert_cache = caching.usable_size(expert_cache, target, DeviceMap.of(best.device_map))
        if expert_cache:
            best = caching.with_cache_of(expert_cache, best, arranger, budgets, workload)
            expert_cache = caching.usable_size(expert_cache, target, DeviceMap.of(best.device_map))

    places = set(best.device_map.values())
    target_map = {"": places.pop()} if len(places) == 1 else best.device_map
    draft_map = None if best.draft_device is None else {"": best.draft_device}
    return PlacementPlan(
        target,
        DeviceMap.of(target_map),
        draft,
        draft_map,
        budgets,
        best.workload,
        suggested_chunk=_chunk_that_avoids_offloading(best, arranger, budgets, workload),
        notes=list(notes_on(best, arranger, budgets, workload)),
        expert_cache=expert_cache,
        may_pin=may_pin,
        left_off=left_off,
        recipe=recipe,
    )


def _chunk_that_avoids_offloading(
    best: Arrangement, arranger: Arranger, budgets: Budgets, asked: Workload
) -> int | None:
    """Finds a prefill chunk size that keeps the target on the GPUs: the plan's own, or one to suggest."""
    if best.is_on_gpus:
        return None if best.workload == asked else best.workload.prefill_chunk_size
    if not asked.on_gpu:
        return None
    for way in (arranger.all_on_gpus, arranger.draft_on_cpu):
        if chunked := first_that_fits(way, budgets, with_smaller_chunks(arranger.target, asked)):
            return chunked.workload.prefill_chunk_size
    return None


def _explain(
    target: Footprint,
    draft: Footprint | None,
    budgets: Budgets,
    workload: Workload,
    device_map: Any,
    expert_cache: int,
    may_pin: bool,
) -> PlacementPlan:
    """Makes a plan of the user's own map for the target."""
    if not isinstance(device_map, Mapping) or not device_map:
        raise ValueError('A device map must give a device for each module, like {"model": 0, "lm_head": 1}.')
    parsed = DeviceMap.parse(target.model, device_map)
    expert_cache = caching.usable_size(expert_cache, target, parsed)
    plan = PlacementPlan(target, parsed, None, None, budgets, workload, expert_cache=expert_cache, may_pin=may_pin)
    if draft is None:
        return plan
    # The draft goes where the map leaves the most room, on a GPU if it fits on one.
    draft_size = Packer(draft, workload.for_draft).whole
    free = plan.free()
    devices = list(budgets.keys() - {"disk"})
    gpus_with_room = [device for device in devices if device != "cpu" and free[device] >= draft_size]
    host = max(gpus_with_room or devices, key=lambda device: free[device])
    return PlacementPlan(
        target, parsed, draft, {"": host}, budgets, workload, expert_cache=expert_cache, may_pin=may_pin
    )
