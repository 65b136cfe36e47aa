"""PEFT would add a LoRA's product to the packed bytes, so it may not wrap packed experts."""

from functools import cache

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .module import PackedExperts


@cache
def refuse_adapters_on_packed_experts() -> None:
    """PEFT asks a module nothing before it wraps it. But each of its layers registers that as its `base_layer`."""
    register_module_module_registration_hook(_refuse_as_base_layer)


def _refuse_as_base_layer(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_layer" and isinstance(child, PackedExperts):
        raise ValueError(
            "An adapter cannot target quantized experts, which 'all-linear' and names such as 'down_proj' include. "
            "Target other layers, such as ['q_proj', 'k_proj', 'v_proj', 'o_proj'], or load the experts unquantized: "
            "with `llm_int8_skip_modules=['experts', 'lm_head']` in a `BitsAndBytesConfig`, with "
            "`Mxfp4Config(dequantize=True)`, or by `model.dequantize()`."
        )
