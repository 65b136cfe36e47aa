"""A report as text, in the form of a plan."""

from collections.abc import Iterator
from typing import Any

from ..placement.sizes import format_size
from .memory import label
from .rendering import INDENT, bar, indented, model_heading, ranges


MARKS = {"weights": "#", "expert_cache": "*", "packed_weights": "+"}


def render_report(report: dict[str, Any]) -> str:
    """Returns the text for `PlacementReport.to_dict()`."""
    lines = [_heading(report)]
    whole = "the whole model" if len(report["devices"]) == 1 else "all that is not elsewhere"
    for row in report["devices"]:
        lines += ["", *_place(row, whole)]
    lines += ["", *_last_call(report["last_call"]), "", "Fast paths:"]
    for name, verdict in report["fast_paths"].items():
        text = name if verdict["on"] else f"{name}: {verdict['reason']}. {verdict['cure']}."
        lines.append(indented(text, first="  on   " if verdict["on"] else "  off  "))
    return "\n".join(lines)


def _heading(report: dict[str, Any]) -> str:
    heading = model_heading(report)
    if report["max_length"]:
        heading += f", planned for batch size {report['batch_size']}, up to {report['max_length']} tokens"
    if report["prefill_chunk_size"]:
        heading += f" in chunks of {report['prefill_chunk_size']}"
    return heading


def _place(row: dict[str, Any], whole: str) -> Iterator[str]:
    """`whole` stands for the model itself among the row's modules."""
    sizes = {name: row[name] for name in MARKS}
    used = sum(sizes.values())
    capacity = f" of {format_size(row['capacity'])}" if row["capacity"] else ""
    yield f"{label(row['device']):<6} [{bar(sizes, MARKS, row['capacity'] or used)}] {format_size(used)}{capacity}"
    legend = [f"{MARKS[name]} {name.replace('_', ' ')} {format_size(size)}" for name, size in sizes.items() if size]
    yield INDENT + "   ".join(legend)
    if row["modules"]:
        yield indented(ranges(row["modules"]) or whole)


def _last_call(call: dict[str, Any] | None) -> Iterator[str]:
    if call is None:
        yield "No call of generate() has ended under this placement."
        return
    yield "The last call:"
    yield f"  {call['steps_replayed']} of {call['steps']} steps were replayed."
    if call["draft_steps_replayed"]:
        yield f"  {call['draft_steps_replayed']} steps of the draft were replayed."
    fetched = f"  {format_size(call['bytes_fetched'])} were fetched from RAM and disk"
    if call["bytes_read_in_place"]:
        fetched += f", with a modelled {format_size(call['bytes_read_in_place'])} of pinned weights"
    yield f"{fetched}."
    if call["expert_cache_hits"] is not None:
        needed = call["expert_cache_hits"] + call["expert_cache_misses"]
        yield f"  {_share(call['expert_cache_hits'], needed)} experts were in the cache."
    if call["tokens_drafted"]:
        yield f"  {_share(call['tokens_accepted'], call['tokens_drafted'])} drafted tokens were accepted."


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / max(whole, 1):.0%})"
