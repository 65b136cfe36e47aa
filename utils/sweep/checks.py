"""What the sweep does with each model. Each check returns tensors that must equal those of one device."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from transformers import LogitsProcessorList

from .inner_methods import methods
from .inputs import loss_inputs


NEW_TOKENS, REPLAY_TOKENS = 3, 8
Inputs = dict[str, Any]


def generate(model: Any, inputs: Inputs, _: Any, **options: Any) -> Any:
    """The tokens and the last scores, since a tiny model's tokens alone often survive a wrong layer."""
    last_scores: list[torch.Tensor] = []

    def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        last_scores[:] = [scores]
        return scores

    torch.manual_seed(0)
    options = {
        "max_new_tokens": NEW_TOKENS,
        "do_sample": False,
        "logits_processor": LogitsProcessorList([note]),
    } | options
    output = model.generate(**inputs, **options)
    return [getattr(output, "sequences", output), *last_scores]


def beams(model: Any, inputs: Inputs, _: Any) -> Any:
    return generate(model, inputs, None, num_beams=2)


def replay(model: Any, inputs: Inputs, _: Any) -> Any:
    """Long enough for several steps after a graph is trusted. The reference is on the CPU, and ignores the flag."""
    return generate(
        model, inputs, None, use_cuda_graph=True, min_new_tokens=REPLAY_TOKENS, max_new_tokens=REPLAY_TOKENS
    )


def poor_draft(model: Any) -> Any:
    """It is wrong in the first row and right in the others, so the target has to take tokens back and shift rows."""

    def err(_: Any, __: Any, output: Any) -> None:
        output.logits[0].neg_()

    draft = copy.deepcopy(model)
    draft.register_forward_hook(err)
    return draft


def _drafted(check: Callable[..., Any], model: Any, inputs: Inputs, cpu_draft: Any) -> Any:
    """The reference has no draft, but must be able to take one."""
    options = {"assistant_model": cpu_draft, "num_assistant_tokens": 2, "assistant_confidence_threshold": 0}
    drafted = check(model, inputs, None, **options)
    return drafted if model.device.type != "cpu" else check(model, inputs, None)


def draft(model: Any, inputs: Inputs, cpu_draft: Any) -> Any:
    return _drafted(generate, model, inputs, cpu_draft)


def _two_rows(model: Any, inputs: Inputs, _: Any, **options: Any) -> Any:
    """The tokens and the cached keys. To look at the scores would make the rows move together."""
    options |= {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "return_dict_in_generate": True}
    torch.manual_seed(0)
    output = model.generate(**inputs, max_new_tokens=2 * NEW_TOKENS, **options)
    layers = getattr(output.cache, "self_attention_cache", output.cache).layers
    return [output.sequences, [getattr(layer, "keys", None) for layer in layers]]


def batch(model: Any, inputs: Inputs, cpu_draft: Any) -> Any:
    return _drafted(_two_rows, model, inputs, cpu_draft)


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
    check.__name__: check for check in (generate, beams, draft, batch, replay, methods, loss, backward, checkpointing)
}
FORWARD_CHECKS = {"loss", "backward", "checkpointing"}
# By model type: checks that simulated GPUs cannot run.
NOT_SIMULATED = {"reformer": {"backward": "its own backward calls its layers, and the simulator is off there"}}
NOT_SIMULATED["diffusion_gemma"] = {"replay": "it denoises whole blocks, and takes no decoding step"}
# They draw noise even when greedy, and a GPU's differs from the CPU's. So their reference runs on one GPU.
DRAW_NOISE = {"diffusion_gemma"}
OUT_OF_SCOPE = {
    # A model whose hooks fetch its weights is not replayed.
    "offload": {"replay"},
    "all-offloaded": {"replay"},
    # It ends as "cuts", which has the rest.
    "moved": {"beams", "draft", "batch", "replay", "checkpointing"},
}
