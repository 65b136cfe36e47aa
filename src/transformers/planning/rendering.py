"""A plan as text."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

from ..placement.sizes import format_size
from .memory import label


BAR_WIDTH, TEXT_WIDTH, INDENT = 40, 100, " " * 7
MARKS = {"weights": "#", "expert_cache": "*", "cache": "=", "working": "-"}
# In bytes a second: PCIe 4 x16 and an NVMe drive. A copy from pageable memory reaches a ninth of the bus's speed.
BUS, DISK, PAGEABLE_SHARE = 25e9, 3e9, 1 / 9


def render(plan: dict[str, Any]) -> str:
    beams = f", {plan['num_beams']} beams" * (plan["num_beams"] > 1)
    lines = [
        f"{plan['model']}: {plan['dtype']}{', quantized' * plan['quantized']}, "
        f"batch size {plan['batch_size']}{beams}, up to {plan['max_length']} tokens"
        + (f" in chunks of {plan['prefill_chunk_size']}" if plan["prefill_chunk_size"] else "")
        + (", replayed" if plan["use_cuda_graph"] else "")
    ]
    for row in plan["devices"]:
        lines += ["", *_device(row, plan["assistant"])]
    lines += ["", "Activations cross:" if plan["crossings"] else "Activations stay on one device."]
    lines += [f"  {label(c['from'])} -> {label(c['to'])} at {c['before']}" for c in plan["crossings"]]
    lines += _cost(plan)
    chunk = plan["suggested_prefill_chunk_size"]
    if chunk and chunk != plan["prefill_chunk_size"]:
        lines += ["", f"Only the prompt's pass does not fit. With prefill_chunk_size={chunk}, nothing is offloaded."]
    for note in plan["notes"]:
        lines += ["", textwrap.fill(note, TEXT_WIDTH, break_on_hyphens=False)]

    problems = [f"The map cuts through {_ranges(plan['cut_blocks'])}."] * bool(plan["cut_blocks"])
    problems += [f"Tied weights are apart, and will share one device: {', '.join(g)}." for g in plan["tied_apart"]]
    problems += [
        f"{label(row['device'])} overflows by {format_size(-row['free'])}"
        + ("." if row["budget"] else ": it has no budget.")
        for row in plan["devices"]
        if row["free"] < 0
    ]
    return "\n".join(lines + ["", "Problems:"] * bool(problems) + [f"  {problem}" for problem in problems])


def _cost(plan: dict[str, Any]) -> Iterator[str]:
    if not (total := plan["offloaded_bytes_per_token"]):
        return
    disk = plan["disk_bytes_per_token"]
    yield from (
        "",
        f"Each decoded token fetches {format_size(total - disk)} from RAM and {format_size(disk)} from disk.",
    )
    if plan["expert_cache"]:
        yield f"That assumes a hit rate of {plan['expert_cache_hit_rate']:.0%} in the cache of experts."
    if not any(isinstance(row["device"], int) and row["weights"] for row in plan["devices"]):
        yield f"At {DISK / 1e9:.0f} GB/s from disk, that allows at most {DISK / total:,.1f} tokens/s."
        return
    pageable, from_disk = BUS * PAGEABLE_SHARE, disk / min(DISK, BUS * PAGEABLE_SHARE)
    yield f"On a bus of {BUS / 1e9:.0f} GB/s (PCIe 4 x16), that allows at most:"
    if plan["expert_cache"]:
        speed = 1 / ((total - disk) / BUS + from_disk)
        yield f"  {speed:,.1f} tokens/s with expert_cache={plan['expert_cache']}, which the plan's map carries"
        return
    yield f"  {1 / ((total - disk) / pageable + from_disk):,.1f} tokens/s through hooks"
    yield f"  {1 / ((total - disk) / BUS + from_disk):,.1f} tokens/s with offload_pinned=True"
    if plan["can_pin"] and total > disk:
        yield "The RAM allows it: pass offload_pinned=True."


def _device(row: dict[str, Any], assistant: str | None) -> Iterator[str]:
    used = row["budget"] - row["free"]
    bar, filled = "", 0
    for name, mark in MARKS.items():
        filled += row[name]
        bar = bar.ljust(round(BAR_WIDTH * filled / max(row["budget"], used, 1)), mark)
    yield f"{label(row['device']):<6} [{bar:.<{BAR_WIDTH}}] {format_size(used)} of {format_size(row['budget'])}"
    if used:
        shown = {name: mark for name, mark in MARKS.items() if row[name] or name != "expert_cache"}
        sizes = [f"{mark} {name.replace('_', ' ')} {format_size(row[name])}" for name, mark in shown.items()]
        yield INDENT + "   ".join([*sizes, f". free {format_size(max(row['free'], 0))}"])
        held = [_ranges(row["modules"]), f"the draft, {assistant}" * row["assistant"]]
        yield textwrap.fill(
            "; ".join(filter(None, held)),
            TEXT_WIDTH,
            initial_indent=INDENT,
            subsequent_indent=INDENT,
            break_on_hyphens=False,
        )


def _ranges(names: list[str]) -> str:
    """`layers.0, layers.1, layers.2` as `layers.0-2`, and likewise `layers.0-2.mlp.experts`."""
    runs: list[list[Any]] = []
    for name in names:
        before, index, after = _split(name)
        if index is not None and runs and runs[-1][0] == before and runs[-1][2:] == [index - 1, after]:
            runs[-1][2] = index
        else:
            runs.append([before, index, index, after])
    return ", ".join(
        before if first is None else f"{before}{first}{f'-{last}' * (last != first)}{after}"
        for before, first, last, after in runs
    )


def _split(name: str) -> tuple[str, int | None, str]:
    match = re.fullmatch(r"(.*\.)(\d+)(\.\D+|)", name)
    return (match[1], int(match[2]), match[3]) if match else (name, None, "")
