"""Reads the JSON of `transformers placement`, or a bare device map."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from .choices import EXPERT_CACHING, Choices
from .planned_maps import PlannedMap
from .refusals import PLAN_IT, No


COUNTS = ("prefill_chunk_size", "expert_cache", "batch_size", "max_length")
SWITCHES = ("offload_pinned", "use_cuda_graph")
NOT_IN_THE_FILE = No("the plan's file names none", PLAN_IT)


def is_file_name(device_map: object) -> bool:
    if isinstance(device_map, str):
        return device_map.strip().lower().endswith(".json")
    return isinstance(device_map, os.PathLike)


def read_device_maps(path: str | os.PathLike) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The target's map, and the draft's if the file is a plan that has one."""
    try:
        content = json.loads(Path(path).expanduser().read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ValueError(f"{path} is not a device map in JSON: {error}") from error
    is_plan = isinstance(content, dict) and isinstance(content.get("device_map"), dict)
    target = content["device_map"] if is_plan else content
    draft = content.get("assistant_device_map") if is_plan else None
    maps = [target] if draft is None else [target, draft]
    if not all(isinstance(each, dict) and each for each in maps):
        raise ValueError(f'{path} must hold a JSON object with entries, like {{"model": 0, "lm_head": 1}}.')
    if not is_plan:
        return target, None

    _check_fields(content, path)
    planned = PlannedMap(target)
    planned.choices = choices_in(content)
    planned.last_device = content.get("last_device")
    return planned, draft


def choices_in(plan: dict[str, Any]) -> Choices:
    """From `PlacementPlan.to_dict()`. A file of an earlier release lacks some fields, and so chooses less."""
    rows = plan.get("devices") or []
    draft_places = (plan.get("assistant_device_map") or {}).values()
    return Choices(
        offload_pinned=bool(plan.get("offload_pinned")),
        expert_cache=plan.get("expert_cache"),
        use_cuda_graph=bool(plan.get("use_cuda_graph")),
        prefill_chunk_size=plan.get("prefill_chunk_size"),
        batch_size=plan.get("batch_size"),
        max_length=plan.get("max_length"),
        draft_device=next(iter(draft_places), None),
        room={row["device"]: row["cache"] + row["working"] for row in rows},
        spare={row["device"]: row["free"] for row in rows},
        left_off={} if "expert_cache" in plan else {EXPERT_CACHING: NOT_IN_THE_FILE},
    )


def _check_fields(plan: dict[str, Any], path: str | os.PathLike) -> None:
    for name in COUNTS:
        value = plan.get(name)
        if value is not None and (type(value) is not int or value < 1):
            raise ValueError(f"`{name}` in {path} must be a whole number above 0, but is {value!r}.")
    for name in SWITCHES:
        if plan.get(name) not in (True, False, None):
            raise ValueError(f"`{name}` in {path} must be true or false, but is {plan[name]!r}.")
    rows = plan.get("devices") or []
    if not isinstance(rows, list) or not all(map(_is_device_row, rows)):
        raise ValueError(f"`devices` in {path} is not as `transformers placement --json` wrote it. Delete that field.")


def _is_device_row(row: object) -> bool:
    if not isinstance(row, dict) or not isinstance(row.get("device"), (int, str)):
        return False
    return all(isinstance(row.get(name), int) for name in ("cache", "working", "free"))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has {name!r} {count} times")
    return dict(pairs)
