"""On a CPU with AVX-512, a call repacks a 4-bit layer of bitsandbytes. Only that CPU's kernel can read the result."""

from typing import Any

from torch import nn


def undo_cpu_layout(layer: Any, *_: Any) -> None:
    """The scales stay rounded to bfloat16. It takes the arguments of a hook before `state_dict`."""
    state = getattr(layer.weight, "quant_state", None)
    if state is None or not getattr(state, "packing_format_for_cpu", False):
        return
    layer._save_to_state_dict({}, "", keep_vars=True)  # this packs the values back, and nested scales
    if state.absmax.ndim == 2:  # it leaves other scales transposed
        state.absmax = state.absmax.T.flatten().float()


def layers_that_repack(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if getattr(module, "support_avx512bf16_for_cpu", False)]
