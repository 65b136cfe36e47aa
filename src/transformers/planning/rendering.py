"""A plan as text."""

import textwrap
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from .memory import format_size, label


BAR_WIDTH, TEXT_WIDTH, INDENT = 40, 100, " " * 7
MARKS = {"weights": "#", "cache": "=", "working": "-"}


def render(plan: dict[str, Any]) -> str:
    beams = f", {plan['num_beams']} beams" * (plan["num_beams"] > 1)
    lines = [
        f"{plan['model']}: {plan['dtype']}{', quantized' * plan['quantized']}, "
        f"batch size {plan['batch_size']}{beams}, up to {plan['max_length']} tokens"
    ]
    for row in plan["devices"]:
        lines += ["", *_device(row, plan["assistant"])]
    lines += ["", "Activations cross:" if plan["crossings"] else "Activations stay on one device."]
    lines += [f"  {label(c['from'])} -> {label(c['to'])} at {c['before']}" for c in plan["crossings"]]

    problems = [f"The map cuts through {_ranges(plan['cut_blocks'])}."] * bool(plan["cut_blocks"])
    problems += [f"Tied weights are apart, and will share one device: {', '.join(g)}." for g in plan["tied_apart"]]
    problems += [
        f"{label(row['device'])} overflows by {format_size(-row['free'])}"
        + ("." if row["budget"] else ": it has no budget.")
        for row in plan["devices"]
        if row["free"] < 0
    ]
    return "\n".join(lines + ["", "Problems:"] * bool(problems) + [f"  {problem}" for problem in problems])


def _device(row: dict[str, Any], assistant: str | None) -> Iterator[str]:
    used = row["budget"] - row["free"]
    bar, filled = "", 0
    for name, mark in MARKS.items():
        filled += row[name]
        bar = bar.ljust(round(BAR_WIDTH * filled / max(row["budget"], used, 1)), mark)
    yield f"{label(row['device']):<6} [{bar:.<{BAR_WIDTH}}] {format_size(used)} of {format_size(row['budget'])}"
    if used:
        sizes = [f"{mark} {name} {format_size(row[name])}" for name, mark in MARKS.items()]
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
    """`layers.0, layers.1, layers.2` as `layers.0-2`."""

    def run_of(item: tuple[int, str]) -> tuple:
        stack, _, index = item[1].rpartition(".")
        return (stack, int(index) - item[0]) if index.isdecimal() else item

    runs = [[name for _, name in run] for _, run in groupby(enumerate(names), key=run_of)]
    return ", ".join(run[0] + (f"-{run[-1].rpartition('.')[2]}" if len(run) > 1 else "") for run in runs)
