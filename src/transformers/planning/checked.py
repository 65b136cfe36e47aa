"""Keeps of a plan what passes its check on this machine."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..generation.decoding.capabilities.positions import position_limits
from ..placement.choices import EXPERT_CACHING, PINNING, REPLAY, Choices
from ..placement.parsed_map import DeviceMap
from ..placement.places import Place, canonical, parse_device
from ..placement.refusals import No
from ..utils import logging
from . import checks
from .memory import budgets_from, free_here, label
from .plan import PlacementPlan
from .planner import MAX_LENGTH, plan_placement


logger = logging.get_logger(__name__)

# For each fast path, the argument of `plan_placement` that turns it off
TURNED_OFF: dict[str, dict[str, Any]] = {
    PINNING: {"offload_pinned": False},
    EXPERT_CACHING: {"expert_cache": 0},
    REPLAY: {"use_cuda_graph": False},
}


def plan_here(target: Any, draft: Any, budgets: Mapping[Place, int], **settings: Any) -> PlacementPlan:
    """As `plan_placement`. A fast path that fails its check gets no room, unless `settings` ask for it."""
    left_off: dict[str, No] = {}
    while True:
        plan = plan_placement(target, draft, budgets, **settings)
        failed = failed_checks(plan.device_map.choices, plan.device_map)
        failures = {name: no for name, no in failed.items() if not any(map(settings.get, TURNED_OFF[name]))}
        if not failures.keys() - left_off.keys():
            break
        for name, no in failures.items():
            left_off[name] = no
            settings |= TURNED_OFF[name]

    warn_of(left_off)
    choices = plan.device_map.choices
    plan.device_map.choices = replace(choices, left_off=choices.left_off | left_off)
    return plan


def failed_checks(choices: Choices, device_map: Mapping[str, Any]) -> dict[str, No]:
    """By the name of a fast path that `choices` use. GPUs that are not here are left to the check of the map."""
    places = {name: canonical(parse_device(at, f"The device map entry {name!r}")) for name, at in device_map.items()}
    gpus = {place: torch.device("cuda", int(place)) for place in places.values() if _is_cuda_gpu(place)}
    main = gpus.get(DeviceMap.of(places).main)
    if main is None:
        return {}

    verdicts: dict[str, No | None] = {}
    if choices.offload_pinned:
        verdicts[PINNING] = checks.against_pinning(main)
    if choices.expert_cache and not verdicts.get(PINNING):
        verdicts[EXPERT_CACHING] = checks.against_expert_cache(main)
    if choices.use_cuda_graph:
        verdicts[REPLAY] = next(filter(None, map(checks.against_replay, gpus.values())), None)
    return {name: no for name, no in verdicts.items() if no is not None}


def warn_of(failures: Mapping[str, No]) -> None:
    for name, no in failures.items():
        logger.warning_once(f"The plan does without {name}: {no}")


def budgets_here(max_memory: Any, offload_folder: Any, loaded: list[nn.Module]) -> dict[Place, int]:
    """
    What a model that is about to be placed may use. `loaded` models count as free memory.

    The disk is the last resort, unless a `max_memory` leaves it out and no folder is given.
    """
    budgets = budgets_from(max_memory, loaded)
    if max_memory is not None:
        free = free_here(loaded)
        if absent := [device for device, size in budgets.items() if size and device not in (*free, "disk")]:
            raise ValueError(f"`max_memory` names {label(absent[0])}, which this machine does not have.")
        # The system can make room in RAM, and nothing can on a GPU.
        budgets |= {gpu: min(size, free[gpu]) for gpu, size in budgets.items() if gpu in free and gpu != "cpu"}
    if "disk" not in budgets and (max_memory is None or offload_folder is not None):
        folder = Path(offload_folder or tempfile.gettempdir()).expanduser().absolute()
        budgets["disk"] = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free
    return budgets


def default_length(config: Any) -> int:
    return min([MAX_LENGTH, *position_limits(config)])


def _is_cuda_gpu(place: Place) -> bool:
    return isinstance(place, int) and torch.cuda.is_available() and place < torch.cuda.device_count()
