"""Fused experts under a kernel, such as FP8's, run on a view that has only the routed ones, numbered anew."""

from typing import Any

from torch import Tensor, nn


def routed_call(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[list[int], tuple] | None:
    """The routed experts and the view's arguments, or None if the call may need more than their rows."""
    if not _has_only_rows_of_experts(module) or len(args) != 3 or kwargs:
        return None
    states, indices, weights = args
    if not isinstance(indices, Tensor) or indices.is_floating_point() or indices.numel() == 0:
        return None
    routed, new_indices = indices.unique(return_inverse=True)
    experts = routed.tolist()
    if experts[0] < 0 or experts[-1] >= module.num_experts:  # a token that goes to none
        return None
    return experts, (states, new_indices.to(indices.dtype), weights)


def _has_only_rows_of_experts(module: Any) -> bool:
    """Upstream's own experts with its common interface. Other code may use an expert's number for anything."""
    if not type(module).__module__.startswith("transformers.") or not hasattr(module, "has_gate"):
        return False
    if module._is_expert_parallel or getattr(module, "has_post_expert_norm", False):
        return False
    tensors = [*module.parameters(), *module.buffers()]
    is_flat = len(tensors) == len([*module.parameters(recurse=False), *module.buffers(recurse=False)])
    return is_flat and all(tensor.is_cpu and tensor.shape[:1] == (module.num_experts,) for tensor in tensors)
