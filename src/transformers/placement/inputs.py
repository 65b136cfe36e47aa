"""Lets a placed model take its inputs from any device, in `forward` and in its other methods."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from . import cpu_linear, methods, safety_net, scopes
from .cpu_packs import packs_of
from .hooks import models_in
from .method_wrappers import Handler, Method, wrap_computing_methods
from .nested_tensors import devices_in, moved
from .operands import AlignOperands
from .peft_guard import guard_peft_if_imported


# An attribute of a model that a map put on one device. It has no hook.
MARK = "_takes_inputs_from_any_device"
# They fetch their main input themselves, so their results must stay where they are.
SELF_SERVING = frozenset(
    """
    edgetam_video llama4 mllama moss_transcribe_diarize phi4_multimodal qwen2_audio sam2_video sam3_tracker_video
    sam3_video timm_wrapper voxtral
    """.split()
)


def take_inputs_from_any_device(model: nn.Module, enabled: bool = True) -> None:
    """For a model that a map put on one device."""
    for submodel in models_in(model):
        if enabled:
            vars(submodel)[MARK] = True
            wrap_methods_if_placed(submodel)
        else:
            vars(submodel).pop(MARK, None)


def wrap_methods_if_placed(model: nn.Module) -> None:
    """Call it when `model` has been placed, or unpickled: its class may be new to this process."""
    if has_a_map(model):
        wrap_computing_methods(type(model), _handler_for)
        # PEFT's wrapper may be around it already, or come later.
        guard_peft_if_imported()
        safety_net.watch_new_parts()


def has_a_map(model: object) -> bool:
    return isinstance(model, nn.Module) and (MARK in model.__dict__ or safety_net.SPREAD in model.__dict__)


def _handler_for(owner: type, name: str) -> Handler | None:
    if name == "forward":
        return _call_forward
    # The loop keeps the device rule by itself, and needs no net.
    return None if (owner.__module__, name) == methods.GENERATION_LOOP else _call_method


def _call_method(method: Method, /, *args: Any, **kwargs: Any) -> Any:
    if not args or not has_a_map(args[0]):
        return method(*args, **kwargs)
    return methods.call_from_any_device(method, args[0], args[1:], kwargs)


def _call_forward(forward: Method, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and cpu_linear.has_planned_kernel(model):
        forward = cpu_linear.with_fast_linear(forward, packs_of(model))
    return _call_on_its_device(forward, model, *args, **kwargs)


def _call_on_its_device(forward: Method, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Does for a model on one device what accelerate's hooks do for a split one. PEFT calls `forward` directly."""
    if MARK not in model.__dict__ or (weight := next(model.parameters(), None)) is None:
        return forward(model, *args, **kwargs)
    device = weight.device
    sources = devices_in([*args, *kwargs.values()])
    is_under_net = not torch.compiler.is_compiling() and scopes.is_active()
    if all(source == device for source in sources):
        if is_under_net and _is_known_to_need_its_inputs_moved(forward) and _is_wholly_on(model, device):
            # The net of a calling method has nothing to do in here, and would slow each operation.
            with scopes.without_alignment():
                return forward(model, *args, **kwargs)
        return forward(model, *args, **kwargs)
    if not _is_wholly_on(model, device):
        return forward(model, *args, **kwargs)

    if _is_known_to_need_its_inputs_moved(forward):
        output = _call_on_its_device(forward, model, *moved(args, device), **moved(kwargs, device))
    else:
        if model.training:
            model.apply(scopes.cover_checkpoint)
        with AlignOperands() as net:
            output = forward(model, *args, **kwargs)
        if not net.was_needed:
            return output
    if is_under_net:
        scopes.note_needed()
    return output if device in sources else tree_map_only(Tensor, lambda each: each.to(sources[0]), output)


def _is_wholly_on(model: nn.Module, device: torch.device) -> bool:
    """Weights on the CPU may be waiting for someone's hooks, such as those of FSDP or diffusers."""
    if device.type == "meta" or any(weight.device != device for weight in model.parameters()):
        return False
    return device.type != "cpu" or not any(m._forward_pre_hooks or "_old_forward" in vars(m) for m in model.modules())


def _is_known_to_need_its_inputs_moved(forward: Method) -> bool:
    """Other code may want an input where it is. The net changes only a call that would fail."""
    package, _, family = forward.__module__.rpartition(".")[0].rpartition(".")
    return package == "transformers.models" and family not in SELF_SERVING
