"""Runs the checks on one model: on the CPU for reference, then under each placement."""

import copy
import re
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from transformers.generation.decoding.graphs import obstacles
from transformers.generation.decoding.graphs.recording import Recording

from .checks import CHECKS, DRAW_NOISE, FORWARD_CHECKS, NOT_SIMULATED, OUT_OF_SCOPE, poor_draft
from .entries import Entry
from .experts import check_experts, is_mixture
from .inputs import generation_inputs
from .placements import INPUT_DEVICES, PLACEMENTS
from .tiny_configs import tiny_model


@dataclass
class Result:
    entry: str
    # Why the model could not be built, or could not generate on one device.
    unbuilt: str | None = None
    # The checks that fail on one device too, or cannot be simulated, with the reason.
    unsupported: dict[str, str] = field(default_factory=dict)
    # By placement and check: None, or the fault and its site.
    faults: dict[str, dict[str, str | None]] = field(default_factory=dict)
    # By placement: None if steps were replayed, or the reason why not.
    unreplayed: dict[str, str | None] = field(default_factory=dict)
    # Whether it has experts, and how they differ from the router's choice, if they do.
    is_mixture: bool = False
    expert_fault: str | None = None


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


def compare(
    entry: Entry, placements: list[str], checks: list[str], left_out: Collection[tuple[str, str]] = ()
) -> Result:
    """Runs each check under each placement, but for the pairs of the two that are `left_out`."""
    result = Result(entry.name, unsupported=dict(NOT_SIMULATED.get(entry.model_type, {})))
    with tempfile.TemporaryDirectory() as folder:
        built, result.unbuilt = attempt(_build, entry, folder)
        if result.unbuilt:
            return result
        reference, inputs = built
        cpu_draft, expected, alone = poor_draft(reference), {}, built
        if entry.model_type in DRAW_NOISE:
            alone = copy.deepcopy(reference).to("cuda:0"), _on("cuda:0", inputs)
        for check in dict.fromkeys(["generate", *checks]):
            expected[check], reason = attempt(_run, check, *alone, cpu_draft)
            if reason:
                result.unsupported[check] = reason
        result.unbuilt = result.unsupported.get("generate")
        result.is_mixture = not result.unbuilt and is_mixture(reference)
        if result.is_mixture:
            _, result.expert_fault = attempt(check_experts, reference, inputs)

        for placement in placements if not result.unbuilt else []:
            options = PLACEMENTS[placement](reference)
            if not options:
                continue
            model, load_fault = attempt(_load, reference, folder, **options)
            if placement == "moved" and not load_fault:
                _, load_fault = attempt(_tour, model, reference)
            device = INPUT_DEVICES.get(placement, "cuda:0")
            with _watching_replay() as reasons:
                result.faults[placement] = {
                    check: load_fault or attempt(_check, check, model, inputs, device, cpu_draft, expected[check])[1]
                    for check in checks
                    if check not in result.unsupported
                    and check not in OUT_OF_SCOPE.get(placement, ())
                    and (placement, check) not in left_out
                }
            if "replay" in result.faults[placement]:
                result.unreplayed[placement] = reasons[-1]
    return result


@contextmanager
def _watching_replay() -> Iterator[list[str | None]]:
    """The last entry is None after a replayed step, unless a warning came later."""
    reasons: list[str | None] = ["no step was replayed, and no warning says why"]
    play = Recording.play

    def noting_play(*args: Any) -> Any:
        reasons.append(None)
        return play(*args)

    def note_warning(text: str) -> None:
        reasons.append(re.sub(r"/\S*/", "", text.partition(": ")[2]))

    with (
        mock.patch.object(Recording, "play", noting_play),
        mock.patch.object(obstacles.logger, "warning_once", note_warning),
    ):
        yield reasons


def _build(entry: Entry, folder: str) -> tuple[Any, dict[str, Any]]:
    model = tiny_model(entry)
    model.save_pretrained(folder)
    return _load(model, folder), generation_inputs(model)


def _load(original: Any, folder: str, **options: Any) -> Any:
    model = type(original).from_pretrained(folder, **options)
    if hasattr(original, "generation_config"):
        model.generation_config = copy.deepcopy(original.generation_config)
    return model


def _tour(model: Any, reference: Any) -> None:
    """Through the disk, and to a split."""
    offloaded = PLACEMENTS["all-offloaded"](reference)["device_map"]
    model.set_device_map({name: place and "disk" for name, place in offloaded.items()})
    model.set_device_map(**PLACEMENTS["cuts"](reference))


def _on(device: str, inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}


def _run(check: str, model: Any, inputs: dict[str, Any], cpu_draft: Any) -> Any:
    # A few models write the arguments of a call into their generation config.
    with mock.patch.object(model, "generation_config", copy.deepcopy(model.generation_config)):
        return CHECKS[check](model, inputs, cpu_draft)


def _check(check: str, model: Any, inputs: dict[str, Any], device: str, cpu_draft: Any, expected: Any) -> None:
    actual = _run(check, model, _on(device, inputs), cpu_draft)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_device=False, equal_nan=True)
    if check not in FORWARD_CHECKS and isinstance(tokens := actual[0], torch.Tensor) and str(tokens.device) != device:
        raise AssertionError(f"the tokens are on {tokens.device}, and the inputs on {device}")
