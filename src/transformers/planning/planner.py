"""Plans a target and its draft together."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ..generation.configuration_utils import GenerationConfig
from ..placement.parsed_map import DeviceMap
from ..placement.places import Place
from ..utils import requires_backends
from .empty_model import parse_dtype
from .footprint import Footprint
from .memory import budgets_from, format_size, label
from .packing import Packer
from .plan import PlacementPlan
from .workload import Workload


Budgets = Mapping[Place, int]
# Chunks to suggest, from the fastest
CHUNKS = [2**power for power in range(13, 3, -1)]
Maps = tuple[dict[str, Place], dict[str, Place] | None]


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
            What you will pass to `generate()`, so that a long prompt is read in passes of this many tokens.
        use_cuda_graph (`bool`, *optional*, defaults to `False`):
            What you will pass to `generate()`, so that there is room for the static cache and the graphs.

    Returns:
        A plan with `device_map` and `assistant_device_map` for `from_pretrained`. Print it to see the reasons.
    """
    requires_backends(plan_placement, ["accelerate"])
    counts = {"batch_size": batch_size, "max_length": max_length, "num_beams": num_beams}
    for name, value in (
        counts | {"prefill_chunk_size": 1 if prefill_chunk_size is None else prefill_chunk_size}
    ).items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"`{name}` must be a whole number that is 1 or more, but is {value!r}.")
    if use_cuda_graph not in (True, False, None):
        raise ValueError(f"`use_cuda_graph` must be True or False, but is {use_cuda_graph!r}.")
    loaded = [model for model in (name_or_path, assistant) if isinstance(model, nn.Module)]
    budgets, dtype = budgets_from(max_memory, loaded), parse_dtype(dtype)
    target = Footprint(name_or_path, dtype, quantization_config, budgets)
    draft = None if assistant is None else Footprint(assistant, dtype, None, budgets)
    drafted = 0 if draft is None else GenerationConfig._get_default_generation_params()["num_assistant_tokens"]
    on_gpu = any(device not in ("cpu", "disk") and size > 0 for device, size in budgets.items())
    is_replayed = bool(use_cuda_graph) and on_gpu and num_beams == 1
    workload = Workload(batch_size, max_length, num_beams, drafted + 1, prefill_chunk_size, on_gpu, is_replayed)

    if device_map is not None:
        return _explain(target, draft, budgets, workload, device_map)
    maps = _plan(target, draft, budgets, workload)
    if maps is None:
        raise ValueError(_shortfall(target, draft, budgets, workload))
    chunk = None
    if on_gpu and not _is_on_gpus(maps):
        chunk = _largest_chunk(target, workload, lambda each: _is_on_gpus(_plan(target, draft, budgets, each)))
    return PlacementPlan(target, DeviceMap.of(maps[0]), draft, maps[1], budgets, workload, chunk)


def _is_on_gpus(maps: Maps | None) -> bool:
    return maps is not None and not {"cpu", "disk"} & set(maps[0].values())


def _largest_chunk(target: Footprint, workload: Workload, is_enough: Callable[[Workload], bool]) -> int | None:
    if target.model.config.is_encoder_decoder or not target.model.can_generate():
        return None
    chunks = [chunk for chunk in CHUNKS if chunk < (workload.prefill_chunk_size or target.length(workload))]
    if not chunks or not is_enough(replace(workload, prefill_chunk_size=chunks[-1])):
        return None
    return chunks[bisect_left(chunks, True, key=lambda chunk: is_enough(replace(workload, prefill_chunk_size=chunk)))]


def _plan(target: Footprint, draft: Footprint | None, budgets: Budgets, workload: Workload) -> Maps | None:
    packer = Packer(target, workload)
    need = 0 if draft is None else Packer(draft, workload).whole
    for pack, draft_device, left in _arrangements(packer, budgets, need):
        if device_map := pack(left):
            if len(set(device_map.values())) == 1:
                device_map = {"": next(iter(device_map.values()))}
            return device_map, None if draft_device is None else {"": draft_device}
    return None


def _arrangements(packer: Packer, budgets: Budgets, need: int) -> Iterator[tuple[Callable, Place | None, Budgets]]:
    """From the best to the worst: how to pack the target, where a draft of `need` bytes goes, and what is left."""
    if not need:
        yield from ((pack, None, budgets) for pack in (packer.on_gpus, packer.with_offload, packer.on_cpu))
        return
    hosts = [device for device in budgets if device != "disk" and budgets[device] >= need]
    # The smallest and the last first, which the target wants least.
    gpus = sorted((device for device in reversed(hosts) if device != "cpu"), key=budgets.__getitem__)
    cpu = [device for device in hosts if device == "cpu"]
    yield from ((packer.on_gpus, gpu, {**budgets, gpu: 0}) for gpu in gpus)
    # A draft never pushes weights of the target off the GPUs, while it can go elsewhere.
    for pack, devices in (
        (packer.on_gpus, gpus + cpu),
        (packer.with_offload, cpu + gpus),
        (packer.on_cpu, cpu + gpus),
    ):
        yield from ((pack, device, {**budgets, device: budgets[device] - need}) for device in devices)


def _explain(
    target: Footprint, draft: Footprint | None, budgets: Budgets, workload: Workload, device_map: Any
) -> PlacementPlan:
    if not isinstance(device_map, Mapping) or not device_map:
        raise ValueError('A device map must give a device for each module, like {"model": 0, "lm_head": 1}.')
    parsed = DeviceMap.parse(target.model, device_map)
    plan = PlacementPlan(target, parsed, None, None, budgets, workload)
    if draft is None:
        return plan
    # The draft goes where the map leaves the most room, on a GPU if it fits on one.
    need, free = Packer(draft, workload).whole, plan.free()
    host = max(budgets.keys() - {"disk"}, key=lambda device: (free[device] >= need and device != "cpu", free[device]))
    return PlacementPlan(target, parsed, draft, {"": host}, budgets, workload)


def _shortfall(target: Footprint, draft: Footprint | None, budgets: Budgets, workload: Workload) -> str:
    def fits(budgets: Budgets, **changes: Any) -> bool:
        return _plan(target, draft, budgets, replace(workload, **changes)) is not None

    def largest(name: str, **changes: Any) -> int:
        values = range(1, getattr(workload, name) + 1)
        return bisect_left(values, True, key=lambda value: not fits(budgets, **changes, **{name: value}))

    device = max(budgets.keys() - {"disk"}, key=lambda device: (device != "cpu", budgets[device], str(device)))
    enough = sum(Packer(model, workload).whole for model in (target, draft) if model)
    extras = range(0, 2 * enough, max(enough // 4096, 1))
    extra = extras[bisect_left(extras, True, key=lambda size: fits({**budgets, device: budgets[device] + size}))]

    remedies = []
    if batch_size := largest("batch_size"):
        remedies.append(f"batch_size={batch_size}")
    if max_length := largest("max_length"):
        remedies.append(f"max_length={max_length}")
    if chunk := _largest_chunk(target, workload, lambda each: _plan(target, draft, budgets, each) is not None):
        remedies.append(f"prefill_chunk_size={chunk}")
    if not remedies and (max_length := largest("max_length", batch_size=1)):
        remedies.append(f"batch_size=1 and max_length={max_length}")
    advice = f"It would fit with {', or with '.join(remedies)}." if remedies else "No batch size or length would fit."
    return (
        f"{target.name} does not fit at batch_size={workload.batch_size} and max_length={workload.max_length}: "
        f"it needs {format_size(extra)} more on {label(device)}. {advice}"
    )
