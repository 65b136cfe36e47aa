"""Keeps the record of each call of `generate()`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..placement.call_record import recording
from ..placement.choices import Choices, choices_of


PLANNED_FOR = "The model's placement was planned for"


def keeps_a_record(generate: Callable[..., Any]) -> Callable[..., Any]:
    """It also tells a call that runs out of memory what was planned."""

    @functools.wraps(generate)
    def recorded(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with recording(self):
                return generate(self, *args, **kwargs)
        except torch.OutOfMemoryError as error:
            choices = choices_of(self)
            if choices is not None and choices.max_length and PLANNED_FOR not in str(error):
                error.args = (f"{error}\n{_how_to_plan_for_more(choices)}",)
            raise

    return recorded


def _how_to_plan_for_more(choices: Choices) -> str:
    return (
        f"{PLANNED_FOR} batch_size={choices.batch_size} and max_length={choices.max_length} tokens, with the prompt. "
        "To plan for more, call `model.set_device_map(transformers.plan_placement(model, batch_size=..., "
        "max_length=...))`, or give the server `--max-model-len`."
    )
