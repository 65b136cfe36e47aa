"""What follows accelerate's dispatch of a model, whoever called it, and how to undo it."""

from typing import Any

from torch import nn

from ..utils import logging
from . import safety_net
from .blocks import cut_blocks
from .hooks import device_hook
from .inputs import take_inputs_from_any_device, wrap_methods_if_placed
from .offload.adoption import adopt
from .repair import aim_hooks_at_weights, place_bare_weights
from .tied_addresses import forget_freed_addresses
from .true_maps import true_map


logger = logging.get_logger(__name__)


class DeviceMapAttribute:
    """`model.hf_device_map`. To assign it is the last act of `accelerate.dispatch_model`."""

    def __get__(self, model: nn.Module | None, owner: type | None = None) -> dict[str, Any]:
        if model is None or "hf_device_map" not in vars(model):
            raise AttributeError("hf_device_map")
        return vars(model)["hf_device_map"]

    def __set__(self, model: nn.Module, device_map: dict[str, Any]) -> None:
        is_new = device_map != vars(model).get("hf_device_map")
        vars(model)["hf_device_map"] = device_map
        if not isinstance(device_map, dict) or "_hf_hook" not in vars(model):
            return
        for name in ("to", "cuda"):  # accelerate's, which refuse to move the model
            if hasattr(vars(model).get(name), "_accelerate_added_attribute"):
                delattr(model, name)
        take_inputs_from_any_device(model, False)
        place_bare_weights(model, device_map)
        adopt(model)
        aim_hooks_at_weights(model)
        vars(model)["hf_device_map"] = true_map(model, device_map, dispatched=device_map)
        cut = cut_blocks(model, device_map)
        safety_net.install(model, set(cut.values()))
        _wrap_methods(model)
        if cut and is_new:
            classes = sorted({type(block).__name__ for block in cut.values()})
            logger.warning(
                f"The device map cuts through {', '.join(cut)}, so activations cross devices inside these blocks, "
                f"which is slow. To keep them whole, pass `no_split_module_classes={classes}` to accelerate, or give "
                "each block a single entry in the map."
            )

    def __delete__(self, model: nn.Module) -> None:
        self.__get__(model)
        del vars(model)["hf_device_map"]


class HookAttribute:
    """`model._hf_hook`. accelerate's `cpu_offload` and `disk_offload` assign no device map, but begin with this."""

    def __get__(self, model: nn.Module | None, owner: type | None = None) -> Any:
        if model is None or "_hf_hook" not in vars(model):
            raise AttributeError("_hf_hook")
        return vars(model)["_hf_hook"]

    def __set__(self, model: nn.Module, hook: Any) -> None:
        vars(model)["_hf_hook"] = hook
        hooks = getattr(hook, "hooks", [hook])
        for each in hooks:
            forget_freed_addresses(model, each)
        is_roots = any(getattr(each, "io_same_device", False) for each in hooks)
        if is_roots and "_old_forward" in vars(model):
            safety_net.install_at_next_call(model)
            _wrap_methods(model)

    def __delete__(self, model: nn.Module) -> None:
        self.__get__(model)
        del vars(model)["_hf_hook"]
        if safety_net.has_net(model):
            safety_net.uninstall(model)


def _wrap_methods(model: nn.Module) -> None:
    for module in model.modules():
        wrap_methods_if_placed(module)


def undispatch(model: nn.Module) -> None:
    """Leaves a plain model, with its weights as they are."""
    from accelerate.hooks import remove_hook_from_module

    safety_net.uninstall(model)
    take_inputs_from_any_device(model, False)
    for module in model.modules():
        vars(module).pop("hf_device_map", None)
        if "_hf_hook" not in vars(module):
            continue
        if (hook := device_hook(module)) is not None:
            hook.offload = False  # or it would bring back the weights that it has
        remove_hook_from_module(module)
        vars(module).pop("_original_forward", None)  # an `Accelerator`'s note of the hook
        if getattr(module.forward, "__func__", None) is type(module).forward:
            del module.forward
