"""A placement, with the figures that explain it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from ..generation.decoding.capabilities.speed import BUS, PAGEABLE_BUS
from ..placement.blocks import cut_blocks, tied_groups
from ..placement.bus import saved_bus
from ..placement.parsed_map import DeviceMap
from ..placement.places import Place, in_order
from ..placement.plan_files import choices_in
from ..placement.planned_maps import PlannedMap
from ..placement.refusals import No
from .fast_paths import has_only_cuda_gpus
from .footprint import Footprint
from .memory import are_here
from .recipes import Recipe
from .rendering import render
from .training import training_notes
from .usage import Layout, Usage
from .workload import Workload


class PlacementPlan:
    """
    Attributes:
        device_map: For the target's `from_pretrained` or `set_device_map`, which also take the plan itself. It carries
            all that the plan chose.
        assistant_device_map: For the draft's, or None without a draft.
        prefill_chunk_size: The tokens of a prompt in one pass, or None for all.
        expert_cache: The bytes of the main GPU for a cache of experts, or None.
    """

    def __init__(
        self,
        target: Footprint,
        device_map: DeviceMap,
        draft: Footprint | None,
        assistant_device_map: dict[str, Place] | None,
        budgets: Mapping[Place, int],
        workload: Workload,
        suggested_chunk: int | None = None,
        notes: Sequence[str] = (),
        expert_cache: int = 0,
        may_pin: bool = False,
        left_off: Mapping[str, No] | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        written = DeviceMap.of(device_map.written)
        layout = Layout(target, device_map)
        last_weight = next(iter(target.parts[-1].weights))

        self.assistant_device_map = assistant_device_map
        self.prefill_chunk_size = workload.prefill_chunk_size
        self.expert_cache = expert_cache or None
        self.device_map = PlannedMap(written.entries)
        self.device_map.last_device = layout.computes_on(last_weight)

        usage = layout.usage(workload, is_cached=bool(expert_cache))
        fetched = layout.fetched(workload, expert_cache)
        hit_rate = None
        if expert_cache:
            usage[layout.main].expert_cache = expert_cache
            hit_rate = round(layout.hit_rate(workload, expert_cache), 3)

        draft_usage = {}
        if draft and assistant_device_map:
            draft_layout = Layout(draft, DeviceMap.of(assistant_device_map))
            draft_usage = draft_layout.usage(workload.for_draft)
        draft_notes = []
        if draft:
            draft_notes = [f"For the draft: {note}" for note in draft.empty.quantization.notes]

        devices = _device_rows(budgets, usage, draft_usage)
        offloads_to_ram = isinstance(layout.main, int) and "cpu" in layout.places.values()
        can_pin = offloads_to_ram and usage["cpu"].total <= budgets.get("cpu", 0)
        crossings = [{"from": here, "to": there, "before": part} for here, there, part in layout.crossings()]
        self._figures = {
            "model": target.name,
            "assistant": draft.name if draft else None,
            "dtype": str(target.dtype).removeprefix("torch."),
            "quantized": target.empty.quantization.is_used,
            "batch_size": workload.batch_size,
            "num_beams": workload.num_beams,
            "max_length": target.length(workload),
            "prefill_chunk_size": workload.prefill_chunk_size,
            "use_cuda_graph": workload.is_replayed,
            "suggested_prefill_chunk_size": suggested_chunk,
            "offload_pinned": bool(expert_cache) or (may_pin and can_pin and has_only_cuda_gpus()),
            "expert_cache": self.expert_cache,
            "expert_cache_hit_rate": hit_rate,
            "offloaded_bytes_per_token": sum(fetched.values()),
            "disk_bytes_per_token": fetched["disk"],
            "can_pin": can_pin,
            "bus": _bus_of(layout.main, budgets),
            "last_device": self.device_map.last_device,
            "training": workload.training.kind if workload.training else None,
            "gradient_checkpointing": bool(workload.training and workload.training.gradient_checkpointing),
            "adapter_bytes": sum(target.empty.adapter_sizes.values()),
            "devices": devices,
            "crossings": crossings,
            "cut_blocks": list(cut_blocks(target.model, device_map.entries)),
            "tied_apart": [names for names in tied_groups(target.model) if _are_apart(names, written)],
            "notes": [*target.empty.quantization.notes, *draft_notes, *training_notes(target, workload), *notes],
            "left_off": {name: asdict(no) for name, no in (left_off or {}).items()},
            "python": recipe.python if recipe else [],
            "commands": recipe.commands if recipe else [],
        }
        self.device_map.choices = replace(choices_in(self.to_dict()), left_off=dict(left_off or {}))

    def free(self) -> dict[Place, int]:
        """The bytes that are left on each device. Less than 0 where it overflows."""
        return {row["device"]: row["free"] for row in self.to_dict()["devices"]}

    def to_dict(self) -> dict[str, Any]:
        """All that `print` shows, and the maps. Sizes are in bytes."""
        return {"device_map": self.device_map, "assistant_device_map": self.assistant_device_map, **self._figures}

    def __repr__(self) -> str:
        return render(self.to_dict())


def _bus_of(main: Place, budgets: Mapping[Place, int]) -> dict[str, Any]:
    """In bytes a second: what `transformers doctor` has measured for that GPU, or else those of PCIe 4 x16."""
    if isinstance(main, int) and are_here(budgets) and (measured := saved_bus(main)):
        return measured._asdict() | {"is_measured": True}
    return {"pinned": BUS, "pageable": PAGEABLE_BUS, "is_measured": False}


def _device_rows(
    budgets: Mapping[Place, int], target_usage: Mapping[Place, Usage], draft_usage: Mapping[Place, Usage]
) -> list[dict[str, Any]]:
    """Adds up the two models' memory on each device that has a budget or is used."""
    rows = []
    for device in in_order({*budgets, *target_usage, *draft_usage}):
        target = target_usage.get(device, Usage())
        draft = draft_usage.get(device, Usage())
        budget = budgets.get(device, 0)
        row = {
            "device": device,
            "budget": budget,
            "weights": target.weights + draft.weights,
            "expert_cache": target.expert_cache + draft.expert_cache,
            "cache": target.cache + draft.cache,
            "working": target.working + draft.working,
            "activations": target.activations,
            "gradients": target.gradients,
            "optimizer": target.optimizer,
            "free": budget - target.total - draft.total,
            "modules": target.parts,
            "assistant": device in draft_usage,
        }
        rows.append(row)
    return rows


def _are_apart(names: list[str], device_map: DeviceMap) -> bool:
    """Whether the map gives these weights several places. One that it leaves out joins the others."""
    return len({device_map.place_of(name) for name in names} - {None}) > 1
