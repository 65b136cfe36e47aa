"""bitsandbytes keeps a weight's scales in objects beside it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ...packed_experts.bnb_cpu_layout import undo_cpu_layout
from .base import Format, brought


SCALE_NAMES = (".absmax", ".SCB")


class _Bitsandbytes(Format):
    methods = ("bitsandbytes",)

    def entries_to_reveal(self, quantizer: Any, offloaded: list[str], pins: bool, files: Sequence[str]) -> list[str]:
        """`llm_int8_enable_fp32_cpu_offload` leaves these unquantized. A checkpoint's layers stay as saved."""
        if not quantizer.quantization_config.llm_int8_enable_fp32_cpu_offload:
            return []
        if not quantizer.pre_quantized:
            return [] if pins else offloaded
        saved = [name for file in files if file.endswith(".safetensors") for name in safe_open(file, "pt").keys()]
        return [entry for entry in offloaded if _is_plain([name for name in saved if name.startswith(f"{entry}.")])]


def _is_plain(saved_names: list[str]) -> bool:
    return bool(saved_names) and not any(name.endswith(SCALE_NAMES) for name in saved_names)


class FourBit(_Bitsandbytes):
    def packed_tensor(self, module: nn.Module) -> Tensor | None:
        weight = module._parameters.get("weight")
        return weight if hasattr(weight, "bnb_quantized") else None

    def bring_state(self, module: Any, device: torch.device) -> None:
        state = module.weight.quant_state
        while state is not None:  # nested scales have a state of their own
            for name in ("absmax", "code", "offset"):
                if isinstance(tensor := getattr(state, name), Tensor):
                    setattr(state, name, brought(tensor, device))
            state = state.state2

    def unshare_state(self, view: Any) -> None:
        state = view.quant_state = view.weight.quant_state = copy.copy(view.weight.quant_state)
        state.state2 = copy.copy(state.state2)

    def prepare_to_move(self, module: Any) -> None:
        undo_cpu_layout(module)


class Int8(_Bitsandbytes):
    def packed_tensor(self, module: nn.Module) -> Tensor | None:
        weight = module._parameters.get("weight")
        return weight if hasattr(weight, "has_fp16_weights") and "state" in vars(module) else None

    def bring_state(self, module: Any, device: torch.device) -> None:
        if module.state.has_fp16_weights:
            module.state.reset_grads()  # the layer quantizes anew
            return
        # The first call takes the scales from the weight. `CB` is another name for its values.
        for holder in (module.weight, module.state):
            if holder.SCB is not None:
                holder.SCB = brought(holder.SCB, device)
                holder.CB = module.weight.data
        module.state.idx = None

    def unshare_state(self, view: Any) -> None:
        view.state = copy.copy(view.state)
