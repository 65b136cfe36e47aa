"""Gives a model whose weights are in place the hooks and the net that it needs, and takes them off again."""

import functools
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any, cast

from torch import nn

from ..utils import logging
from . import formats, safety_net
from .blocks import OFFLOADED, ancestry, cut_blocks, entry_for, routed_experts_in
from .direct_copies import check_inputs_in
from .expert_cache import attachment
from .hooks import Hooked, device_hook, hooks_in, is_model
from .inputs import take_inputs_from_any_device, wrap_methods_if_placed
from .method_wrappers import as_written
from .offload.calls import children_read_by_kernels
from .offload.disk import CopiedToDisk
from .parsed_map import DeviceMap
from .repair import aim_hooks_at_weights
from .true_maps import true_map


logger = logging.get_logger(__name__)


def dispatch(model: nn.Module, device_map: DeviceMap, skip_keys: Any, preloaded_classes: Collection[str] = ()) -> None:
    """For a model with no device hooks. One that computes on one device and copies no weights gets none."""
    places = set(device_map.entries.values())
    if "disk" in places:
        CopiedToDisk.attach(model)
    fetches = device_map.main != "cpu" and device_map.has_offloading
    if fetches or len({device_map.computes_on(place) for place in places}) > 1:
        _add_device_hooks(model, device_map, skip_keys, preloaded_classes)
        fit_to_hooks(model, device_map.entries)
    else:
        take_inputs_from_any_device(model)


def fit_to_hooks(model: nn.Module, device_map: Mapping[str, Any]) -> None:
    """What follows any dispatch, ours or accelerate's."""
    take_inputs_from_any_device(model, False)
    for module in model.modules():
        formats.settle(module)  # accelerate moves only parameters and buffers
    attachment.detach_from_other_gpus(model)
    aim_hooks_at_weights(model)
    check_inputs_in(device_hook(model))
    safety_net.install(model, set(cut_blocks(model, device_map).values()))
    wrap_methods(model)


def record_map(model: nn.Module, device_map: dict[str, Any]) -> None:
    """Sets `hf_device_map` to what the user wrote, corrected where that is not true."""
    written = getattr(device_map, "as_written", device_map)
    vars(model)["hf_device_map"] = true_map(model, dict(written), dispatched=device_map)


def warn_of_cuts(model: nn.Module, device_map: Mapping[str, Any]) -> None:
    cut = cut_blocks(model, device_map)
    if cut and "_hf_hook" in vars(model):
        classes = sorted({type(block).__name__ for block in cut.values()})
        logger.warning(
            f"The device map cuts through {', '.join(cut)}, so activations cross devices inside these blocks, "
            f"which is slow. To keep them whole, pass `no_split_module_classes={classes}` to accelerate, or give "
            "each block a single entry in the map."
        )


def wrap_methods(model: nn.Module) -> None:
    for module in model.modules():
        wrap_methods_if_placed(module)


def undispatch(model: nn.Module) -> None:
    """Leaves the weights as they are, and the user's own hooks and forwards too."""
    safety_net.uninstall(model)
    take_inputs_from_any_device(model, False)
    for module in model.modules():
        vars(module).pop("hf_device_map", None)
        vars(module).pop(CopiedToDisk.ATTRIBUTE, None)
        if "_hf_hook" in vars(module):
            _remove_device_hooks(module)
    attachment.detach(model)


def _add_device_hooks(
    model: nn.Module, device_map: DeviceMap, skip_keys: Any, preloaded_classes: Collection[str]
) -> None:
    """On the root, and below each entry on every module with tensors, so that any of them can be called directly."""
    from .offload.hook import AlignDevicesHook

    experts = routed_experts_in(model)
    models = {name: module for name, module in model.named_modules() if is_model(module)}
    around_models = {name for name in _ancestors(models) if entry_for(name, models) is None}
    for name, module in model.named_modules():
        preloads = type(module).__name__ in preloaded_classes
        fetches = device_map.main != "cpu" and _reads_offloaded_tensors(module, name, device_map, preloads)
        place = device_map.place_of(name)
        has_tensors = next(chain(module.parameters(), module.buffers()), None) is not None
        if fetches:
            device = device_map.main
        elif name in around_models:  # as PEFT's wrapper. The model inside may be moved without it.
            device = None
        elif module is model:
            device = device_map.main
        elif place is not None and (has_tensors or name in device_map.entries):
            device = device_map.computes_on(place)
        else:
            device = None
        if device is not None or module is model:
            hook = AlignDevicesHook(device, io_same_device=module is model, skip_keys=skip_keys)
            hook.fetches = fetches
            hook.preloads = preloads
            hook.is_in_experts = entry_for(name, experts) is not None
            _add_first(module, hook)


def _ancestors(names: Collection[str]) -> set[str]:
    return {ancestor for name in names for ancestor in ancestry(name)}


def _reads_offloaded_tensors(module: nn.Module, name: str, device_map: DeviceMap, preloads: bool) -> bool:
    tensors = [*module.named_parameters(name, recurse=preloads), *module.named_buffers(name, recurse=preloads)]
    for child_name in children_read_by_kernels(module):
        child = module._modules.get(child_name)
        if child is not None:
            tensors += child.named_parameters(f"{name}.{child_name}".lstrip("."))
    return any(tensor.is_cpu and device_map.place_of(path) in OFFLOADED for path, tensor in tensors)


def _add_first(module: nn.Module, hook: Any) -> None:
    """accelerate's `append=True` would drop a forward that the user has put on top of an earlier hook."""
    from accelerate.hooks import add_hook_to_module

    if "_hf_hook" in vars(module):
        vars(module)["_hf_hook"] = _in_sequence([hook, *_users_hooks(module)])
    else:
        # A wrapper would answer with that of the module inside it.
        cast(Hooked, module)._old_forward = module.forward
        add_hook_to_module(module, hook)


def _remove_device_hooks(module: nn.Module) -> None:
    from accelerate.hooks import remove_hook_from_module

    users_hooks = _users_hooks(module)
    # A forward that the user has put on top of the hook's goes on calling that, and so needs some hook.
    vars(module)["_hf_hook"] = _in_sequence(users_hooks)
    forward = vars(module).get("forward")
    is_hooks_forward = isinstance(forward, functools.partial) and forward.func.__module__ == "accelerate.hooks"
    if users_hooks or not is_hooks_forward:
        return
    remove_hook_from_module(module)
    vars(module).pop("_original_forward", None)  # an `Accelerator`'s note of the hook
    # The class's method may have been wrapped since the hook took it.
    if getattr(module.forward, "__func__", None) in (type(module).forward, as_written(type(module).forward)):
        del module.forward


def _users_hooks(module: nn.Module) -> list[Any]:
    from accelerate import hooks

    from .offload.hook import AlignDevicesHook

    ours = (hooks.ModelHook, hooks.AlignDevicesHook, AlignDevicesHook)
    return [hook for hook in hooks_in(vars(module)["_hf_hook"]) if type(hook) not in ours]


def _in_sequence(hooks: list[Any]) -> Any:
    from accelerate.hooks import ModelHook, SequentialHook

    if len(hooks) < 2:
        return hooks[0] if hooks else ModelHook()
    sequence = SequentialHook(*hooks)
    sequence.no_grad = any(hook.no_grad for hook in hooks)
    return sequence
