"""The forward of a module whose weights are offloaded. It computes with copies, and never changes the module."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from ..formats import format_of
from ..hooks import EXPERT_CACHE, Hooked, device_hook, hook_device, is_model, offloads
from ..module_views import rebound
from ..scopes import Aligned, innermost
from .fetching import FetchOperands
from .refetching import keeping_no_weights
from .routed_experts import routed_call
from .views import FetchedView, view_of_experts


if TYPE_CHECKING:
    from .hook import AlignDevicesHook


TORCH_ONLY_PACKAGES = ("torch.nn.", "transformers.pytorch_utils")
TORCH_ONLY_EXPERTS = (None, "eager", "auto", "batched_mm", "grouped_mm")


def fetch_in_forward(module: nn.Module) -> None:
    """For a module with a hook. It may be called again."""
    if not isinstance(vars(module).get("_old_forward"), Aligned):
        torch.compiler.disable(_wrap)(module)


def children_read_by_kernels(module: nn.Module) -> list[str]:
    """Those that upstream's `force_accelerate_hooks` names."""
    return getattr(type(module).forward, "_reads_children", [])


def _wrap(module: nn.Module) -> None:
    cast(Hooked, module)._old_forward = _Fetching(module, "_old_forward", fetches=True)


class _Fetching(Aligned):
    def _call(self, net: FetchOperands, args: tuple, kwargs: dict[str, Any]) -> Any:  # type: ignore[override]
        if not offloads(self.module):  # someone kept a reference
            return self.__wrapped__(*args, **kwargs)
        cache = vars(self.module).get(EXPERT_CACHE)
        if cache is not None and cache.serves(self.module, args, kwargs):  # the forward asks it for the weights
            return self.__wrapped__(*args, **kwargs)
        hook = device_hook(self.module)
        gpu = hook_device(hook)
        if format_of(self.module) is not None:
            return keeping_no_weights(partial(self._call_packed, gpu), self.module, args, kwargs)
        paths = _parts_fetched_whole(self.module, innermost(self.__wrapped__), hook)
        if not paths:
            result = self.__wrapped__(*args, **kwargs)
            # A table of positions may look up its rows with no tensor of the GPU's.
            return result.to(gpu) if isinstance(self.module, nn.Embedding) and isinstance(result, Tensor) else result

        routed = routed_call(self.module, args, kwargs) if hook.is_in_experts else None
        if routed is not None:
            experts, own_args = routed
            if forward := rebound(self.__wrapped__, self.module, view_of_experts(self.module, experts, gpu)):
                return forward(*own_args)

        view = FetchedView(self.module, paths, gpu, net)
        # A function that is tied to the module itself still has the net.
        forward = rebound(self.__wrapped__, self.module, view.module) or self.__wrapped__
        try:
            return forward(*args, **kwargs)
        finally:
            view.write_back()

    def _call_packed(self, gpu: torch.device, /, *args: Any, **kwargs: Any) -> Any:
        """Nothing is written back: what a quantized layer sets in a call is a cache, and would stay on the GPU."""
        view = FetchedView(self.module, [""], gpu, FetchOperands())
        forward = rebound(self.__wrapped__, self.module, view.module)
        if forward is None:
            raise RuntimeError(
                f"An offloaded {type(self.module).__name__} runs on a copy of itself, and its patched `forward` is "
                "tied to the original. Patch it with a method, or use `register_forward_hook`."
            )
        return forward(*args, **kwargs)


def _parts_fetched_whole(module: nn.Module, forward: Callable[..., Any], hook: "AlignDevicesHook") -> list[str]:
    """The parts whose weights come before the call. All others come as torch's functions read them."""
    if hook.preloads:
        return [path for path, _ in module.named_modules()]
    if _uses_torch_alone(module, forward, hook):
        return []
    return ["", *children_read_by_kernels(module)]


def _uses_torch_alone(module: nn.Module, forward: Callable[..., Any], hook: "AlignDevicesHook") -> bool:
    if getattr(module, "_reads_weights_through_torch", False):
        return True
    package = getattr(forward, "__module__", None) or ""
    if package.startswith(TORCH_ONLY_PACKAGES) or isinstance(module, nn.Embedding) or is_model(module):
        return True
    is_upstreams = package.startswith("transformers.models.")
    if not hook.is_in_experts:
        return is_upstreams and isinstance(module, nn.Linear)
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    if package.startswith("transformers.integrations.") or implementation not in TORCH_ONLY_EXPERTS:
        return False
    # Other code's experts run upstream's functions, unless they are eager.
    return is_upstreams or (hasattr(module, "has_gate") and implementation not in (None, "eager"))
