"""The two attributes by which a model learns that accelerate has dispatched it."""

from typing import Any

from torch import nn

from . import safety_net
from .dispatch import fit_to_hooks, warn_of_cuts, wrap_methods
from .hooks import hooks_in
from .inputs import MARK
from .offload.pinned import is_pinned
from .peft_guard import guard_peft_for_hqq, guard_peft_if_imported
from .repair import place_bare_weights
from .tied_addresses import forget_freed_addresses
from .true_maps import true_map


class DeviceMapAttribute:
    """`model.hf_device_map`. To assign it is the last act of `accelerate.dispatch_model`."""

    def __get__(self, model: nn.Module | None, owner: type | None = None) -> dict[str, Any]:
        if model is None or "hf_device_map" not in vars(model):
            guard_peft_for_hqq()
            raise AttributeError("hf_device_map")
        guard_peft_if_imported()
        return vars(model)["hf_device_map"]

    def __set__(self, model: nn.Module, device_map: dict[str, Any]) -> None:
        is_new = device_map != vars(model).get("hf_device_map")
        vars(model)["hf_device_map"] = device_map
        for name in ("to", "cuda"):  # accelerate's, which refuse to move the model
            if hasattr(vars(model).get(name), "_accelerate_added_attribute"):
                delattr(model, name)
        if not isinstance(device_map, dict):
            return
        if "_hf_hook" not in vars(model):
            if any(map(is_pinned, model.parameters())):  # accelerate takes them to be on their GPU already
                vars(model)["hf_device_map"] = true_map(model, device_map, dispatched=device_map)
            return
        place_bare_weights(model, device_map)
        fit_to_hooks(model, device_map)
        vars(model)["hf_device_map"] = true_map(model, device_map, dispatched=device_map)
        if is_new:
            warn_of_cuts(model, device_map)

    def __delete__(self, model: nn.Module) -> None:
        self.__get__(model)
        del vars(model)["hf_device_map"]


class HookAttribute:
    """`model._hf_hook`. The net goes with the root's hook, and comes back with the next one."""

    def __get__(self, model: nn.Module | None, owner: type | None = None) -> Any:
        if model is None or "_hf_hook" not in vars(model):
            raise AttributeError("_hf_hook")
        return vars(model)["_hf_hook"]

    def __set__(self, model: nn.Module, hook: Any) -> None:
        vars(model)["_hf_hook"] = hook
        for each in hooks_in(hook):
            forget_freed_addresses(model, each)
        is_roots = any(getattr(each, "io_same_device", False) for each in hooks_in(hook))
        # `generate()` gives such a hook to the encoder of a pinned model too, which computes on one device.
        has_nothing_to_align = MARK in vars(model) and getattr(hook, "execution_device", None) is None
        if is_roots and "_old_forward" in vars(model) and not has_nothing_to_align:
            safety_net.install_at_next_call(model)
            wrap_methods(model)

    def __delete__(self, model: nn.Module) -> None:
        self.__get__(model)
        del vars(model)["_hf_hook"]
        if safety_net.has_net(model):
            safety_net.uninstall(model)
