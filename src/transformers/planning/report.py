"""`explain_placement`: where a loaded model is, what its last call did, and which fast paths are off."""

from dataclasses import asdict
from typing import Any

from torch import nn

from ..placement.call_record import last_record
from ..placement.choices import Choices, choices_of
from ..placement.hooks import models_in
from ..placement.offload.watching import unnoticed
from .report_calls import call_figures
from .report_fast_paths import fast_paths
from .report_places import place_rows
from .report_text import render_report


class PlacementReport:
    """Print it, or read `to_dict()`. It does not change with the model."""

    def __init__(self, figures: dict[str, Any]) -> None:
        self._figures = figures

    def to_dict(self) -> dict[str, Any]:
        """All that `print` shows. Sizes are in bytes."""
        return dict(self._figures)

    def __repr__(self) -> str:
        return render_report(self._figures)


def explain_placement(model: Any) -> PlacementReport:
    """
    Tells where a model's weights are, what its last call of `generate()` did, and how to make it faster.

    Args:
        model ([`PreTrainedModel`]):
            A loaded model, which is not changed. It may be wrapped, as by PEFT, or be given as its pipeline.

    Returns:
        A report to print. Its `to_dict()` has `devices`, `last_call` and `fast_paths`.
    """
    model = _model_in(model)
    record = last_record(model)
    choices = choices_of(model)
    with unnoticed():  # or a cache of experts would take this look for an edit
        rows = place_rows(model)
        last_call = None if record is None else call_figures(model, record)
        verdicts = fast_paths(model, rows, record)
    planned = choices or Choices()
    return PlacementReport(
        {
            "model": str(model.name_or_path or type(model).__name__),
            "dtype": str(model.dtype).removeprefix("torch."),
            "quantized": getattr(model, "hf_quantizer", None) is not None,
            "planned": choices is not None,
            "batch_size": planned.batch_size,
            "max_length": planned.max_length,
            "prefill_chunk_size": planned.prefill_chunk_size,
            "devices": rows,
            "last_call": last_call,
            "fast_paths": {
                name: {"on": no is None, "reason": None, "cure": None} | (asdict(no) if no else {})
                for name, no in verdicts.items()
            },
        }
    )


def _model_in(given: Any) -> Any:
    module = given if isinstance(given, nn.Module) else getattr(given, "model", None)
    if not isinstance(module, nn.Module) or not models_in(module):
        raise TypeError(
            f"`explain_placement` takes a loaded model of transformers, but got {type(given).__name__}. For one that "
            "is not loaded, print `plan_placement(name)`."
        )
    return models_in(module)[0]
