"""
Faster linear layers for a few tokens in float32 on a CPU.

torch sends them to MKL. On AMD's CPUs that takes about as long for three tokens as for three passes, and oneDNN does
not. A draft's rounding changes no result, so it may also read a copy of its weights that has half the bytes.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.functional import linear
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .call_record import running_call
from .choices import choices_of
from .cpu_packs import Packs, onednn_linear


# Below these sizes a call of oneDNN costs more than it saves. Above so many tokens, MKL catches up.
MIN_WIDTH = 512
MIN_WEIGHT_SIZE = 2**21
MAX_TOKENS = 64


def obstacle_to_fast_linear(model: Any) -> str | None:
    """Why `with_fast_linear` would not pay for `model` on a CPU that has not been tried, or None."""
    if reason := obstacle_in_model(model):
        return reason
    if not has_planned_kernel(model) and not mkl_is_known_to_be_slow():
        return "MKL is not known to be slow on this CPU"
    return None


def obstacle_in_model(model: Any) -> str | None:
    """Why `with_fast_linear` would not pay for `model` on any CPU, or None. To watch each call has a cost too."""
    if reason := _obstacle_to_any_kernel(model):
        return reason
    if not torch.backends.mkldnn.is_available() or not torch.backends.mkldnn.enabled:
        return "torch has no oneDNN, or it is turned off"
    all_values = sum(weight.numel() for weight in _linear_weights(model))
    suitable_values = sum(weight.numel() for weight in suitable_weights(model))
    return None if 2 * suitable_values > all_values else "its weights are small, or not float32"


def suitable_weights(model: nn.Module) -> list[Tensor]:
    return [weight for weight in _linear_weights(model) if _suits_onednn(weight)]


def has_planned_kernel(model: Any) -> bool:
    """Whether its own `forward` uses the kernel, in every call."""
    choices = choices_of(model)
    return choices is not None and choices.cpu_kernel


def with_fast_linear(forward: Callable[..., Any], packs: Packs | None = None) -> Callable[..., Any]:
    @functools.wraps(forward, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        with _OneDnnLinear(packs):
            return forward(*args, **kwargs)

    return run


def obstacle_to_half_weights(model: Any) -> str | None:
    """Why `view_with_half_weights` cannot serve `model`, or None."""
    if reason := _obstacle_to_any_kernel(model):
        return reason
    if "fbgemm" not in torch.backends.quantized.supported_engines or torch.backends.quantized.engine == "qnnpack":
        return "torch has no kernel for float16 weights on this CPU"
    if any("forward" in vars(module) for module in model.modules()):
        return "it has hooks of a device map, or a patched `forward`"
    if any(map(is_parametrized, model.modules())):
        return "it has a parametrized module, which torch does not copy"
    return None if any(map(_has_float32_weight, model.modules())) else "it has no linear layer in float32"


def view_with_half_weights(module: Any) -> Any:
    """A shallow copy, with the same hooks, whose linear layers multiply in float32 by weights rounded to float16."""
    view = copy.copy(module)
    vars(view)["_modules"] = {
        name: None if child is None else view_with_half_weights(child) for name, child in module._modules.items()
    }
    if _has_float32_weight(module):
        vars(view)["forward"] = functools.partial(_half_linear, _half_weight_of(module))
    return view


def _obstacle_to_any_kernel(model: Any) -> str | None:
    if model.device.type != "cpu" or torch.is_autocast_enabled("cpu"):
        return "it does not compute in float32 on the CPU"
    if getattr(model.config.get_text_config(decoder=True), "hidden_size", 0) < MIN_WIDTH:
        return "it is too narrow to gain"
    return None


def _linear_weights(model: nn.Module) -> list[Tensor]:
    weights = [module._parameters.get("weight") for module in model.modules() if isinstance(module, nn.Linear)]
    return [weight for weight in weights if weight is not None]


class _OneDnnLinear(TorchFunctionMode):
    def __init__(self, packs: Packs | None) -> None:
        super().__init__()
        self._packs = packs

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not linear or kwargs or not _onednn_can_multiply(*args):
            return func(*args, **kwargs or {})
        states, weight, *bias = args
        if self._packs is not None:
            weight = self._packs.best_for(weight, states.shape[:-1].numel(), running_call())
        return onednn_linear(states, weight, *bias)


def _onednn_can_multiply(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    # A dispatch mode, such as a counter of operations, may not know oneDNN's.
    if not torch.backends.mkldnn.enabled or is_in_torch_dispatch_mode():
        return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    operands = [tensor for tensor in (states, weight, bias) if tensor is not None]
    if not all(map(_is_plain, operands)) or not _suits_onednn(weight):
        return False
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
        return False
    if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_contiguous()):
        return False
    return states.ndim > 1 and states.shape[-1] == weight.shape[1] and 0 < states.shape[:-1].numel() <= MAX_TOKENS


class _HalfWeight(NamedTuple):
    # Of the layer's tensors when the copy was made
    signs: list[Any]
    packed: Any


_half_weights: "weakref.WeakKeyDictionary[nn.Module, _HalfWeight]" = weakref.WeakKeyDictionary()


def _half_weight_of(layer: nn.Linear) -> Any:
    """It lasts as long as the layer. An edit that the signs missed would cost acceptance, and change no text."""
    tensors = [tensor.detach() for tensor in (layer.weight, layer.bias) if tensor is not None]
    signs: list[object] = [(tensor.data_ptr(), tensor.shape, tensor[-1].sum().item()) for tensor in tensors]
    signs += [tensor._version for tensor in tensors if not tensor.is_inference()]
    if layer not in _half_weights or _half_weights[layer].signs != signs:
        _half_weights[layer] = _HalfWeight(signs, torch.ops.quantized.linear_prepack_fp16(*tensors))
    return _half_weights[layer].packed


def _half_linear(packed: Any, input: Tensor) -> Tensor:
    return torch.ops.quantized.linear_dynamic_fp16(input, packed)


def _has_float32_weight(module: nn.Module) -> bool:
    return type(module) is nn.Linear and _is_plain(module.weight)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype is torch.float32


def _suits_onednn(weight: Tensor) -> bool:
    return _is_plain(weight) and weight.ndim == 2 and weight.numel() >= MIN_WEIGHT_SIZE and weight.is_contiguous()


@functools.cache
def mkl_is_known_to_be_slow() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
