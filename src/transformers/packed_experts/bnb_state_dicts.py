"""
`load_state_dict` for the linear layers of bitsandbytes.

torch takes only a weight's packed values. It leaves the old scales beside them, and with `assign` it puts a plain
parameter in the place of the one that holds the scales. These hooks run before it.
"""

from typing import Any

from bitsandbytes.functional import QuantState
from bitsandbytes.nn import Int8Params, Linear4bit, Linear8bitLt, Params4bit
from torch import Tensor, nn

from .bnb_cpu_layout import undo_cpu_layout


def load_scales_with_weights(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            layer.register_load_state_dict_pre_hook(_load_four_bit)
        elif isinstance(layer, Linear8bitLt) and not layer.state.has_fp16_weights:
            layer.register_load_state_dict_pre_hook(_load_eight_bit)


def _load_four_bit(layer: Any, tensors: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    name = f"{prefix}weight"
    if name not in tensors or not getattr(layer.weight, "bnb_quantized", False):
        return
    undo_cpu_layout(layer)
    values = _packed_values(layer, tensors, name)
    assigns = metadata.get("assign_to_params_buffers", False)
    scales = {key: tensors.pop(key).clone() for key in list(tensors) if key.startswith(f"{name}.")}
    if not scales:
        raise _without_scales(name)
    state = QuantState.from_dict(scales, values.device if assigns else layer.weight.device)
    if assigns:
        tensors[name] = Params4bit(values, quant_storage=values.dtype, module=layer, bnb_quantized=True)
    weight = tensors[name] if assigns else layer.weight
    layer.quant_state = state
    vars(weight).update(
        quant_state=state, blocksize=state.blocksize, compress_statistics=state.nested, quant_type=state.quant_type
    )


def _load_eight_bit(layer: Any, tensors: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    name = f"{prefix}weight"
    if name not in tensors or layer.weight.is_floating_point():
        return
    values = _packed_values(layer, tensors, name)
    assigns = metadata.get("assign_to_params_buffers", False)
    if (scales := tensors.pop(f"{prefix}SCB", None)) is None:
        raise _without_scales(name)
    if assigns:
        tensors[name] = Int8Params(values, requires_grad=False)
    weight: Any = tensors[name] if assigns else layer.weight
    weight.CB, weight.SCB = weight.data, scales.to(weight.device, copy=True)
    layer.state.CB = layer.state.SCB = None  # the next call takes them from the weight


def _packed_values(layer: Any, tensors: dict[str, Tensor], name: str) -> Tensor:
    values, own = tensors[name].data, layer.weight
    if values.dtype != own.dtype or values.shape != own.shape:
        raise ValueError(
            f"`{name}` is quantized, as {own.dtype} of shape {tuple(own.shape)}, and cannot take {values.dtype} of "
            f"shape {tuple(values.shape)}. Use `from_pretrained` to quantize other weights."
        )
    return values


def _without_scales(name: str) -> ValueError:
    return ValueError(f"`{name}` is quantized, and came without its scales. Pass all of its layer's `state_dict()`.")
