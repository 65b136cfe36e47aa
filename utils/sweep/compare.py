"""Runs the checks on one model: on the CPU for reference, then under each placement."""

import copy
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .checks import CHECKS, OUT_OF_SCOPE
from .entries import Entry
from .inputs import generation_inputs
from .placements import PLACEMENTS
from .tiny_configs import tiny_model


@dataclass
class Result:
    entry: str
    # Why the model could not be built, or could not generate on one device.
    unbuilt: str | None = None
    # The checks that fail on one device too, with the reason.
    unsupported: dict[str, str] = field(default_factory=dict)
    # By placement and check: None, or the fault and its site.
    faults: dict[str, dict[str, str | None]] = field(default_factory=dict)


def describe(error: BaseException) -> str:
    """The error, and the innermost line of transformers that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/transformers/" in frame.filename]
    sites = [frame for frame in frames if "/placement/" not in frame.filename] or frames
    site = f" at {Path(sites[-1].filename).name}:{sites[-1].lineno}" if sites else ""
    return f"{type(error).__name__}{site}: {' '.join(str(error).split())[:160]}"


def attempt(action: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, str | None]:
    try:
        return action(*args, **kwargs), None
    except Exception as error:
        return None, describe(error)


def compare(entry: Entry, placements: list[str], checks: list[str]) -> Result:
    result = Result(entry.name)
    with tempfile.TemporaryDirectory() as folder:
        built, result.unbuilt = attempt(_build, entry, folder)
        if result.unbuilt:
            return result
        reference, inputs = built
        cpu_copy, expected = copy.deepcopy(reference), {}
        for check in dict.fromkeys(["generate", *checks]):
            expected[check], reason = attempt(CHECKS[check], reference, inputs, cpu_copy)
            if reason:
                result.unsupported[check] = reason
        result.unbuilt = result.unsupported.get("generate")

        for placement in placements if not result.unbuilt else []:
            options = PLACEMENTS[placement](reference)
            model, load_fault = attempt(type(reference).from_pretrained, folder, **options)
            device = "cpu" if placement == "cpu-inputs" else "cuda:0"
            result.faults[placement] = {
                check: load_fault or attempt(_check, check, model, inputs, device, cpu_copy, expected[check])[1]
                for check in checks
                if check not in result.unsupported and check not in OUT_OF_SCOPE.get(placement, ())
            }
    return result


def _build(entry: Entry, folder: str) -> tuple[Any, dict[str, Any]]:
    model = tiny_model(entry)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder), generation_inputs(model)


def _check(check: str, model: Any, inputs: dict[str, Any], device: str, cpu_copy: Any, expected: Any) -> None:
    moved = {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}
    actual = CHECKS[check](model, moved, cpu_copy)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_device=False, equal_nan=True)
    if check in ("beams", "draft") and isinstance(actual, torch.Tensor) and actual.device != torch.device(device):
        raise AssertionError(f"the tokens are on {actual.device}, and the inputs on {device}")
