"""Why a model cannot be replayed, as far as that is known before it runs."""

import sys
from typing import Any

from torch.nn.modules import module as torch_module

from ....placement.expert_cache.attachment import why_the_host_waits
from ....placement.hooks import compute_devices
from ....utils import logging


logger = logging.get_logger(__name__)


class NotReplayable(Exception):
    """Its text is the reason."""


def warn(model: Any, reason: str) -> None:
    logger.warning_once(f"`use_cuda_graph` is ignored for {type(model).__name__}: {reason}.")


def obstacle(model: Any) -> str | None:
    if not any(device.type == "cuda" for device in compute_devices(model)):
        return "it is on no CUDA GPU"
    if getattr(model, "_device_mesh", None) is not None:
        return "it is spread over ranks"
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "a replay would skip the global forward hooks"
    if reason := why_the_host_waits(model):
        return f"the host manages its cache of experts, as {reason}"
    for name, module in model.named_modules():
        if reason := _module_obstacle(module, f"`{name}`" if name else "the model"):
            return reason
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    if attention not in ("sdpa", "eager", None):
        return f"it attends with {attention!r}, and only 'sdpa' and 'eager' take the mask of a static cache"
    return None


def masks_by_window(model: Any) -> bool:
    """Whether the mask keeps a sliding window. Some models leave that to their cache, but a mirror has all keys."""
    names = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
    homes = {
        kind.__module__ for module in model.modules() if hasattr(module, "config") for kind in type(module).__mro__
    }
    homes = {home for home in homes if not home.startswith("transformers.") or ".models." in home}
    return any(names & vars(sys.modules[home]).keys() for home in homes if home in sys.modules)


def _module_obstacle(module: Any, name: str) -> str | None:
    if any(weight is not None and not weight.is_cuda for weight in module._parameters.values()):
        return f"{name} is on the CPU or offloaded"
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    if not all(map(_is_harmless, hooks)):
        return f"a replay would skip the forward hooks of {name}"
    # A check in the first steps cannot see a branch that is taken thousands of tokens later.
    rope = str(vars(module).get("rope_type"))
    if "dynamic" in rope or "longrope" in rope:
        return f"{name} rescales its positions in Python as the text grows"
    return None


def _is_harmless(hook: Any) -> bool:
    """Whether it is one of the libraries' own hooks that change no value."""
    home, name = getattr(hook, "__module__", None) or "", getattr(hook, "__name__", "")
    if home == "transformers.utils.output_capturing":  # hidden states become outputs of the graph
        return True
    # Gradient checkpointing leaves this on the embeddings, and `generate()` computes no gradients.
    return home.partition(".")[0] in ("transformers", "peft", "trl") and name.startswith("make_inputs_require_grad")
