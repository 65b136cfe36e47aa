"""What the sweep does with each model. Each check returns tensors that must equal those of one device."""

from collections.abc import Callable
from typing import Any

import torch

from transformers import LogitsProcessorList

from .inputs import loss_inputs


NEW_TOKENS = 3
Inputs = dict[str, Any]


def _generate(model: Any, inputs: Inputs, **options: Any) -> Any:
    torch.manual_seed(0)
    output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, **options)
    return getattr(output, "sequences", output)


def generate(model: Any, inputs: Inputs, _: Any) -> Any:
    """With the last logits, since a tiny model's tokens alone often survive a wrong layer."""
    last_scores = []

    def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        last_scores[:] = [scores]
        return scores

    return [_generate(model, inputs, logits_processor=LogitsProcessorList([note])), *last_scores]


def beams(model: Any, inputs: Inputs, _: Any) -> Any:
    return _generate(model, inputs, num_beams=2)


def draft(model: Any, inputs: Inputs, cpu_copy: Any) -> Any:
    """The reference has no draft, but must be able to take one."""
    drafted = _generate(model, inputs, assistant_model=cpu_copy, num_assistant_tokens=1)
    return drafted if model.device.type != "cpu" else _generate(model, inputs)


def loss(model: Any, inputs: Inputs, _: Any) -> Any:
    torch.manual_seed(0)
    with torch.no_grad():
        return model(**loss_inputs(model, inputs)).loss + 0


def backward(model: Any, inputs: Inputs, _: Any) -> Any:
    torch.manual_seed(0)
    model.zero_grad()
    try:
        model.train()(**loss_inputs(model, inputs)).loss.backward()
    finally:
        model.eval()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def checkpointing(model: Any, inputs: Inputs, _: Any) -> Any:
    model.activation_checkpointing_enable()
    try:
        return backward(model, inputs, None)
    finally:
        model.activation_checkpointing_disable()


CHECKS: dict[str, Callable[[Any, Inputs, Any], Any]] = {
    check.__name__: check for check in (generate, beams, draft, loss, backward, checkpointing)
}
OUT_OF_SCOPE = {
    # A bare `forward()` on a model with no map keeps PyTorch's rule.
    "cpu-inputs": {"loss", "backward", "checkpointing"},
    # Accelerate's offload is for inference: it drops a weight, and so its gradient, after each use.
    "offload": {"backward", "checkpointing"},
    "all-offloaded": {"backward", "checkpointing"},
}
