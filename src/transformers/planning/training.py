"""Reads the options of a plan for training, and says in words what such a plan assumes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..placement.sizes import format_size
from .adapters import lora_as_python
from .footprint import Footprint
from .workload import Training, Workload


if TYPE_CHECKING:
    from peft import PeftConfig


def parse_training(training: Any, gradient_checkpointing: Any) -> tuple[Training | None, "PeftConfig | None"]:
    """Returns the step to plan for, and the adapter's config if `training` is one."""
    if gradient_checkpointing not in (True, False, None):
        raise ValueError(f"`gradient_checkpointing` must be True or False, but is {gradient_checkpointing!r}.")
    if training is None or training is False:
        if gradient_checkpointing:
            raise ValueError('`gradient_checkpointing` is for training. Also set `training` to "lora" or "full".')
        return None, None

    is_checkpointed = bool(gradient_checkpointing)
    if hasattr(training, "peft_type"):
        return Training("lora", is_checkpointed), training
    kind = training.strip().lower() if isinstance(training, str) else None
    if kind not in ("lora", "full"):
        raise ValueError(f'`training` must be "lora", "full" or a `peft.LoraConfig`, but is {training!r}.')
    return Training(kind, is_checkpointed), None


def refuse_in_training(**is_given: bool) -> None:
    """Raises for the first option that is given. These are the options that a step has no room or no use for."""
    for name, given in is_given.items():
        if given:
            raise ValueError(f"`{name}` is only for a plan to generate. Leave out either it or `training`.")


def require_trainable(target: Footprint, training: Training) -> None:
    if training.kind == "full" and target.empty.quantization.is_used:
        raise ValueError(
            f"{target.name} is quantized, and quantized weights cannot be trained. "
            'Set `training` to "lora", or plan the model unquantized.'
        )
    if training.gradient_checkpointing and not target.model.supports_gradient_checkpointing:
        raise ValueError(f"{type(target.model).__name__} does not support gradient checkpointing.")


def training_notes(target: Footprint, workload: Workload) -> Iterator[str]:
    if workload.training is None:
        return
    if target.empty.default_adapter is not None:
        yield f"No adapter was given, so the plan is for {lora_as_python(target.empty.default_adapter)}."
    trained = sum(target.updates(workload).trained.values())
    loss = target.needs(workload)[-1]
    yield (
        f"The step is AdamW's, on {format_size(trained)} of weights. The logits and the loss "
        f"in float32 take {format_size(loss.activations + loss.working)} of the activations and the working room. "
        "The optimizer's temporaries use that room after them."
    )
    if workload.training.gradient_checkpointing:
        yield "Call model.activation_checkpointing_enable(), or give the Trainer activation_checkpointing=True."
    if not target.training_needs.is_traced(workload):
        yield "The model cannot run without values, so its activations are a rough estimate. Keep a wide margin."
