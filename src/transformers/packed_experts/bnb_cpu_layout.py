"""On a CPU with AVX-512, a call repacks a 4-bit layer of bitsandbytes. Only that CPU's kernel can read the result."""

from functools import cache
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


# bitsandbytes' attribute of a layer that may repack, and ours of one that would if it had no adapter
REPACKS = "support_avx512bf16_for_cpu"
REPACKS_WITHOUT_ADAPTER = "_repacks_without_adapter"


def undo_cpu_layout(layer: Any, *_: Any) -> None:
    """The scales stay rounded to bfloat16. It takes the arguments of a hook before `state_dict`."""
    state = getattr(layer.weight, "quant_state", None)
    if state is None or not getattr(state, "packing_format_for_cpu", False):
        return
    layer._save_to_state_dict({}, "", keep_vars=True)  # this packs the values back, and nested scales
    if state.absmax.ndim == 2:  # it leaves other scales transposed
        state.absmax = state.absmax.T.flatten().float()


def layers_that_repack(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if getattr(module, REPACKS, False)]


@cache
def keep_plain_layout_under_adapters() -> None:
    """PEFT reads the weight of its `base_layer` to merge, and for DoRA. It would misread a repacked one."""
    register_module_module_registration_hook(_follow_adapter)


def _follow_adapter(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    if layer is None:
        return
    if name == "base_layer" and vars(layer).get(REPACKS):
        undo_cpu_layout(layer)
        vars(layer).update({REPACKS: False, REPACKS_WITHOUT_ADAPTER: True})
    elif name != "base_layer" and _is_adapter_of(parent._modules.get(name), layer):  # it is being unloaded
        vars(layer)[REPACKS] = vars(layer).pop(REPACKS_WITHOUT_ADAPTER)


def _is_adapter_of(module: nn.Module | None, layer: nn.Module) -> bool:
    return REPACKS_WITHOUT_ADAPTER in vars(layer) and module is not None and layer in module.children()
