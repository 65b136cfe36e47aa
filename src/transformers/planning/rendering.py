"""A plan as text."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..placement.sizes import format_size
from .memory import label
from .speeds import DISK, computes_on_gpu, fetching_seconds


BAR_WIDTH = 40
TEXT_WIDTH = 100
INDENT = " " * 7
MARKS = {"weights": "#", "expert_cache": "*", "cache": "=", "working": "-"}
TRAINING_MARKS = {"weights": "#", "gradients": "+", "optimizer": "%", "activations": "=", "working": "-"}


def render(plan: dict[str, Any]) -> str:
    """Returns the text for `PlacementPlan.to_dict()`."""
    lines = [_heading(plan)]
    for row in plan["devices"]:
        lines += ["", *_device(row, plan["assistant"], TRAINING_MARKS if plan["training"] else MARKS)]
    lines += ["", *_crossings(plan["crossings"])]
    if plan["offloaded_bytes_per_token"] and not plan["training"]:
        lines += ["", *_offloading_cost(plan)]

    chunk = plan["suggested_prefill_chunk_size"]
    if chunk and chunk != plan["prefill_chunk_size"]:
        lines += ["", f"Only the prompt's pass does not fit. With prefill_chunk_size={chunk}, nothing is offloaded."]
    if computes_on_gpu(plan):
        for name, no in plan["left_off"].items():
            lines += ["", textwrap.fill(f"It does without {name}: {no['reason']}. {no['cure']}.", TEXT_WIDTH)]
    for note in plan["notes"]:
        lines += ["", textwrap.fill(note, TEXT_WIDTH, break_on_hyphens=False)]

    problems = [f"  {problem}" for problem in _problems(plan)]
    if problems:
        lines += ["", "Problems:", *problems]
    if plan["python"]:
        lines += ["", "To use it:", *(f"  {line}" for line in plan["python"])]
    if plan["commands"]:
        lines += ["", "From the command line:", *(f"  {line}" for line in plan["commands"])]
    return "\n".join(lines)


def model_heading(figures: dict[str, Any]) -> str:
    """Names the model and its precision, for a plan or a report."""
    heading = f"{figures['model']}: {figures['dtype']}"
    return f"{heading}, quantized" if figures["quantized"] else heading


def _heading(plan: dict[str, Any]) -> str:
    """Names the model and the workload."""
    heading = model_heading(plan)
    if plan["adapter_bytes"]:
        heading += f", an adapter of {format_size(plan['adapter_bytes'])}"
    if plan["training"]:
        heading += ", for LoRA training" if plan["training"] == "lora" else ", for full training"
    if plan["gradient_checkpointing"]:
        heading += " with gradient checkpointing"
    heading += f", batch size {plan['batch_size']}"
    if plan["num_beams"] > 1:
        heading += f", {plan['num_beams']} beams"
    heading += f", up to {plan['max_length']} tokens"
    if plan["prefill_chunk_size"]:
        heading += f" in chunks of {plan['prefill_chunk_size']}"
    if plan["use_cuda_graph"]:
        heading += ", replayed"
    return heading


def _crossings(crossings: list[dict[str, Any]]) -> Iterator[str]:
    """Lists where activations go from one device to another."""
    if not crossings:
        yield "Activations stay on one device."
        return
    yield "Activations cross:"
    for crossing in crossings:
        yield f"  {label(crossing['from'])} -> {label(crossing['to'])} at {crossing['before']}"


def _problems(plan: dict[str, Any]) -> Iterator[str]:
    """Lists what is wrong with the map."""
    if plan["cut_blocks"]:
        yield f"The map cuts through {ranges(plan['cut_blocks'])}."
    for names in plan["tied_apart"]:
        yield f"Tied weights are apart, and will share one device: {', '.join(names)}."
    for row in plan["devices"]:
        if row["free"] < 0:
            ending = "." if row["budget"] else ": it has no budget."
            yield f"{label(row['device'])} overflows by {format_size(-row['free'])}{ending}"


def _offloading_cost(plan: dict[str, Any]) -> Iterator[str]:
    """Says how many bytes a token fetches, and the highest speed that this allows."""
    total = plan["offloaded_bytes_per_token"]
    from_disk = plan["disk_bytes_per_token"]
    from_ram = total - from_disk
    yield f"Each decoded token fetches {format_size(from_ram)} from RAM and {format_size(from_disk)} from disk."
    if plan["expert_cache"]:
        yield f"That assumes a hit rate of {plan['expert_cache_hit_rate']:.0%} in the cache of experts."

    if not computes_on_gpu(plan):
        yield f"At {DISK / 1e9:.0f} GB/s from disk, that allows at most {DISK / total:,.1f} tokens/s."
        return

    pageable_speed = 1 / fetching_seconds(plan, is_pinned=False)
    pinned_speed = 1 / fetching_seconds(plan, is_pinned=True)
    bus = plan["bus"]
    origin = "measured here" if bus["is_measured"] else "PCIe 4 x16"
    yield f"On a bus of {bus['pinned'] / 1e9:.0f} GB/s ({origin}), that allows at most:"
    if plan["expert_cache"]:
        yield f"  {pinned_speed:,.1f} tokens/s with expert_cache={plan['expert_cache']}, which the plan's map carries"
        return
    yield f"  {pageable_speed:,.1f} tokens/s through hooks"
    yield f"  {pinned_speed:,.1f} tokens/s with offload_pinned=True"
    if plan["offload_pinned"]:
        yield "The plan pins them."
    elif plan["can_pin"] and from_ram > 0 and not plan["left_off"]:
        yield "The RAM allows it: pass offload_pinned=True."


def _device(row: dict[str, Any], assistant: str | None, marks: dict[str, str]) -> Iterator[str]:
    """Shows one device: a bar of its memory, the bar's legend, and the modules on it."""
    used = row["budget"] - row["free"]
    drawn = bar(row, marks, max(row["budget"], used))
    yield f"{label(row['device']):<6} [{drawn}] {format_size(used)} of {format_size(row['budget'])}"
    if not used:
        return
    yield INDENT + _legend(row, marks)

    contents = []
    if modules := ranges(row["modules"]):
        contents.append(modules)
    if row["assistant"]:
        contents.append(f"the draft, {assistant}")
    yield indented("; ".join(contents))


def indented(text: str, first: str = INDENT) -> str:
    """Wraps `text` below a device's bar. `first` starts its first line."""
    return textwrap.fill(text, TEXT_WIDTH, initial_indent=first, subsequent_indent=INDENT, break_on_hyphens=False)


def bar(sizes: Mapping[str, Any], marks: Mapping[str, str], full: int) -> str:
    """Draws each use of memory with its mark, and what is free with dots."""
    drawn = ""
    filled = 0
    for name, mark in marks.items():
        filled += sizes[name]
        drawn = drawn.ljust(round(BAR_WIDTH * filled / max(full, 1)), mark)
    return drawn.ljust(BAR_WIDTH, ".")


def _legend(row: dict[str, Any], marks: dict[str, str]) -> str:
    """Gives the size of each section of the bar."""
    entries = []
    for name, mark in marks.items():
        if name == "expert_cache" and not row[name]:
            continue
        entries.append(f"{mark} {name.replace('_', ' ')} {format_size(row[name])}")
    entries.append(f". free {format_size(max(row['free'], 0))}")
    return "   ".join(entries)


@dataclass
class _Range:
    """Module names that differ only in an index, which counts from `first` to `last`."""

    prefix: str
    first: int
    last: int
    suffix: str

    def is_followed_by(self, other: "_Range") -> bool:
        return self.prefix == other.prefix and self.suffix == other.suffix and self.last + 1 == other.first

    def __str__(self) -> str:
        if self.first == self.last:
            return f"{self.prefix}{self.first}{self.suffix}"
        return f"{self.prefix}{self.first}-{self.last}{self.suffix}"


def ranges(names: list[str]) -> str:
    """Writes `layers.0, layers.1, layers.2` as `layers.0-2`, and likewise `layers.0-2.mlp.experts`."""
    entries: list[_Range | str] = []
    for name in names:
        match = re.fullmatch(r"(.*\.)(\d+)(\.\D+|)", name)
        if match is None:
            entries.append(name)
            continue
        index = int(match[2])
        current = _Range(prefix=match[1], first=index, last=index, suffix=match[3])
        previous = entries[-1] if entries else None
        if isinstance(previous, _Range) and previous.is_followed_by(current):
            previous.last = index
        else:
            entries.append(current)
    return ", ".join(map(str, entries))
