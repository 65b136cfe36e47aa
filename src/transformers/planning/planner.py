"""Plans a target and its draft together."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..generation.configuration_utils import GenerationConfig
from ..placement.expert_cache.sizing import cache_size
from ..placement.parsed_map import DeviceMap
from ..placement.planned_maps import PlannedMap
from ..utils import requires_backends
from . import caching
from .arranging import Arrangement, Arranger, Budgets, first_that_fits
from .chunking import with_smaller_chunks
from .empty_model import parse_dtype
from .footprint import Footprint
from .memory import budgets_from, gpus_in
from .packing import Packer
from .plan import PlacementPlan
from .reasons import notes_on, shortfall
from .workload import Workload


def plan_placement(
    name_or_path: Any,
    assistant: Any = None,
    max_memory: Mapping[Any, Any] | str | None = None,
    batch_size: int = 1,
    max_length: int = 4096,
    *,
    num_beams: int = 1,
    dtype: Any = None,
    quantization_config: Any = None,
    device_map: Mapping[str, Any] | None = None,
    prefill_chunk_size: int | None = None,
    use_cuda_graph: bool = False,
    expert_cache: int | str | None = None,
) -> PlacementPlan:
    """
    Plans where a model and its draft go, with room to generate. Only configs are read.

    Args:
        name_or_path (`str`, `os.PathLike` or [`PreTrainedModel`]):
            The model, as for `from_pretrained`, or a loaded one, which is not changed.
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
            fit. A model that is loaded with the plan gets this setting in its `generation_config`.
        use_cuda_graph (`bool`, *optional*, defaults to `False`):
            What you will pass to `generate()`, so that there is room for the static cache and the graphs.
        expert_cache (`int` or `str`, *optional*):
            The size of the cache of experts, or 0 for none. By default, a mixture that does not fit on the GPUs gets
            what is spare, if the RAM can hold its experts.

    Returns:
        A plan with `device_map` and `assistant_device_map` for `from_pretrained`. Print it to see the reasons.
    """
    requires_backends(plan_placement, ["accelerate"])
    if prefill_chunk_size is None and isinstance(device_map, PlannedMap):
        prefill_chunk_size = device_map.prefill_chunk_size
    if expert_cache is None and isinstance(device_map, PlannedMap):
        expert_cache = device_map.expert_cache
    cache_bytes = cache_size(expert_cache)
    _require_count("batch_size", batch_size)
    _require_count("max_length", max_length)
    _require_count("num_beams", num_beams)
    if prefill_chunk_size is not None:
        _require_count("prefill_chunk_size", prefill_chunk_size)
    if use_cuda_graph not in (True, False, None):
        raise ValueError(f"`use_cuda_graph` must be True or False, but is {use_cuda_graph!r}.")

    loaded = [model for model in (name_or_path, assistant) if isinstance(model, nn.Module)]
    budgets = budgets_from(max_memory, loaded)
    dtype = parse_dtype(dtype)
    target = Footprint(name_or_path, dtype, quantization_config, budgets)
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
    )
    if device_map is not None:
        return _explain(target, draft, budgets, workload, device_map, cache_bytes)
    return _plan(target, draft, budgets, workload, None if expert_cache is None else cache_bytes)


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"`{name}` must be a whole number that is 1 or more, but is {value!r}.")


def _plan(
    target: Footprint, draft: Footprint | None, budgets: Budgets, workload: Workload, expert_cache: int | None
) -> PlacementPlan:
    """Chooses the maps. If `expert_cache` is None, it also chooses the size of the cache of experts."""
    arranger = Arranger(target, draft)
    best = arranger.best(budgets, workload)
    if best is None:
        raise ValueError(shortfall(arranger, budgets, workload))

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
) -> PlacementPlan:
    """Makes a plan of the user's own map for the target."""
    if not isinstance(device_map, Mapping) or not device_map:
        raise ValueError('A device map must give a device for each module, like {"model": 0, "lm_head": 1}.')
    parsed = DeviceMap.parse(target.model, device_map)
    expert_cache = caching.usable_size(expert_cache, target, parsed)
    plan = PlacementPlan(target, parsed, None, None, budgets, workload, expert_cache=expert_cache)
    if draft is None:
        return plan
    # The draft goes where the map leaves the most room, on a GPU if it fits on one.
    draft_size = Packer(draft, workload.for_draft).whole
    free = plan.free()
    devices = list(budgets.keys() - {"disk"})
    gpus_with_room = [device for device in devices if device != "cpu" and free[device] >= draft_size]
    host = max(gpus_with_room or devices, key=lambda device: free[device])
    return PlacementPlan(target, parsed, draft, {"": host}, budgets, workload, expert_cache=expert_cache)
