"""Why a model or its cache cannot be replayed, as far as that is known before it runs."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import nn
from torch.nn.modules import module as torch_module

from ....cache_utils import (
    Cache,
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionAndStaticFullAttentionLayer,
    LinearAttentionAndStaticSlidingWindowAttentionLayer,
    LinearAttentionLayer,
    StaticCache,
    StaticLayer,
    StaticSlidingWindowLayer,
)
from ....placement import direct_copies, host_route
from ....placement.call_record import CallRecord
from ....placement.choices import REPLAY
from ....placement.expert_cache.attachment import why_the_host_waits
from ....placement.hooks import compute_devices
from ....placement.refusals import No
from ....utils import logging
from .cache_layers import cross_attention_cache, self_attention_cache


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel


logger = logging.get_logger(__name__)

KNOWN_LAYERS = {
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionAndStaticFullAttentionLayer,
    LinearAttentionAndStaticSlidingWindowAttentionLayer,
    LinearAttentionLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
}
WINDOW_MASK_FUNCTIONS = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
DRAFT_REPLAY = "replay of the draft"
LEAVE_IT_OFF = "No setting changes that, and `use_cuda_graph=False` skips the attempt"
ON_NO_GPU = No("it is on no CUDA GPU", "Put it on one, where there is one")
NO_STATIC_CACHE = No("it has no static cache", LEAVE_IT_OFF)
LOAD_IT_PLANNED = 'Load it with `device_map="planned"`, on a machine with a GPU and the RAM to pin what does not fit'


class NotReplayable(Exception):
    """Its text is the reason."""

    def __init__(self, reason: str, cure: str = LEAVE_IT_OFF) -> None:
        super().__init__(reason)
        self.cure = cure


def step_aside(model: nn.Module, no: No, record: CallRecord) -> None:
    """Notes why `model` is not replayed in a call. That is a warning only if the user has asked for replay."""
    record.decisions[REPLAY if id(model) == record.model_id else DRAFT_REPLAY] = no
    if not record.replay_is_planned:
        logger.warning_once(f"`use_cuda_graph` is ignored for {type(model).__name__}: {no}")


def obstacle(model: "PreTrainedModel") -> No | None:
    """Why the model cannot be replayed, or None."""
    devices = compute_devices(model)
    if not any(device.type == "cuda" for device in devices):
        return ON_NO_GPU
    if host_route.is_used_among(devices):
        return No(
            "copies between its GPUs go through the host, as direct ones are corrupt", direct_copies.CURE.rstrip(".")
        )
    if getattr(model, "_device_mesh", None) is not None:
        return No("it is spread over ranks", "Split it with a device map")
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return No("a replay would skip the global forward hooks", "Remove them")
    if no := why_the_host_waits(model):
        return No(f"the host manages its cache of experts, as {no.reason}", no.cure)
    for name, module in _described_modules(model):
        if any(weight is not None and not weight.is_cuda for weight in module._parameters.values()):
            return No(f"{name} is on the CPU or offloaded", LOAD_IT_PLANNED)
        if not all(map(_is_harmless, [*module._forward_hooks.values(), *module._forward_pre_hooks.values()])):
            return No(f"a replay would skip the forward hooks of {name}", "Remove them")
    return obstacle_in_architecture(model)


def obstacle_in_architecture(model: "PreTrainedModel") -> No | None:
    """Why the model could be replayed on no machine, or None. It needs no weights."""
    for name, module in _described_modules(model):
        # A check in the first steps cannot see a branch that is taken thousands of tokens later.
        rope = str(vars(module).get("rope_type"))
        if "dynamic" in rope or "longrope" in rope:
            return No(f"{name} rescales its positions in Python as the text grows", LEAVE_IT_OFF)
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    if attention not in ("sdpa", "eager", None):
        reason = f"it attends with {attention!r}, and only 'sdpa' and 'eager' take the mask of a static cache"
        return No(reason, 'Load it with `attn_implementation="sdpa"`')
    return None


def cache_obstacle(cache: Cache | None) -> str | None:
    """Why no static cache can take the contents of `cache`, or None."""
    if cache is None:
        return "it has no static cache, or `use_cache` is off"
    if reason := _attention_cache_obstacle(self_attention_cache(cache)):
        return reason
    cross_attention = cross_attention_cache(cache)
    if cross_attention is None:
        return None
    return _attention_cache_obstacle(cross_attention)


def masks_by_window(model: nn.Module) -> bool:
    """Whether the mask keeps a sliding window. Some models leave that to their cache, but ours has all keys."""
    classes = {cls for module in model.modules() if hasattr(module, "config") for cls in type(module).__mro__}
    return any(_imports_window_mask(cls.__module__) for cls in classes)


def _imports_window_mask(module_name: str) -> bool:
    """Whether this Python module is a model's own code, and has a function that masks by a window."""
    is_common_code = module_name.startswith("transformers.") and ".models." not in module_name
    if is_common_code or module_name not in sys.modules:
        return False
    return not WINDOW_MASK_FUNCTIONS.isdisjoint(vars(sys.modules[module_name]))


def _attention_cache_obstacle(cache: Cache) -> str | None:
    if getattr(cache, "offloading", False):  # a model's own kind of cache may lack it
        return f"it has no static cache for an offloading {type(cache).__name__}"
    if type(cache) not in (DynamicCache, StaticCache):
        return f"it has no static cache for {type(cache).__name__}"
    for layer in cache.layers:
        if type(layer) not in KNOWN_LAYERS:
            return f"it has no static cache for {type(layer).__name__}"
        if isinstance(layer, LinearAttentionLayer) and layer.record_past:
            return "to take drafted tokens back, its recurrent layers keep state in Python"
    return None


def _described_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(f"`{name}`" if name else "the model", module) for name, module in model.named_modules()]


def _is_harmless(hook: Callable[..., object]) -> bool:
    """Whether it is one of the libraries' own hooks that change no value."""
    module_name = getattr(hook, "__module__", None) or ""
    name = getattr(hook, "__name__", "")
    if module_name == "transformers.utils.output_capturing":  # hidden states become outputs of the graph
        return True
    # Gradient checkpointing leaves this on the embeddings, and `generate()` computes no gradients.
    package, _, _ = module_name.partition(".")
    return package in ("transformers", "peft", "trl") and name.startswith("make_inputs_require_grad")
