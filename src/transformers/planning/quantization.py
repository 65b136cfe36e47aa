"""How a model will be quantized when it runs, which its checkpoint, the user's config and the GPU decide together."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..placement.places import Place
from . import quantized
from .bnb_sizes import bnb_sizes, has_quantized_experts, is_fused_experts
from .checkpoints import tensor_names
from .matrices import PackedSize
from .memory import are_here, gpus_in


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


FP8 = ("fp8", "mxfp8")
OFFLOADABLE = ("awq", "bitsandbytes", "compressed-tensors", "gptq", "mxfp4", "quanto", "torchao", *FP8)
# On older GPUs, upstream unpacks FP8 weights.
FP8_CAPABILITY = (8, 9)


class Quantization:
    """
    Attributes:
        config: The checkpoint's, else the user's, else None.
        settings: That as a dict, with the options for loading that the user's config adds to a checkpoint's.
        notes: What `sizes` has assumed, and why a size is not the checkpoint's.
    """

    def __init__(self, saved: Any, given: Any) -> None:
        self.config = saved or given
        self.is_saved = bool(saved)
        self.settings = _settings_of(saved or given or {})
        if saved and hasattr(given, "get_loading_attributes"):
            self.settings |= given.get_loading_attributes()
        self.method = quantized.method_of(self.settings)
        self.notes: list[str] = []

    @property
    def is_used(self) -> bool:
        return bool(self.settings) and not self.settings.get("dequantize")

    @property
    def can_offload(self) -> bool:
        return self.method in OFFLOADABLE

    @property
    def spares_offloaded(self) -> bool:
        """Whether the modules that a map offloads are left unquantized."""
        return not self.is_saved and bool(self.settings.get("llm_int8_enable_fp32_cpu_offload"))

    def sizes(
        self, model: "PreTrainedModel", source: str | os.PathLike | nn.Module, budgets: Mapping[Place, int] | None
    ) -> dict[str, PackedSize] | None:
        """By name, for the quantized weights of the empty `model`. None if only the format's library can tell."""
        if not self.is_used:
            return {}
        if self.method == "bitsandbytes":
            return self._bnb_sizes(model, source)
        if self.method in FP8 and not self._keeps_fp8(budgets):
            return {}
        if self.method == "compressed-tensors":
            return self._compressed_tensors_sizes(model, budgets)
        if self.method in quantized.FORMATS:
            return quantized.packed_sizes(model, self.settings)
        return None

    def _bnb_sizes(self, model: "PreTrainedModel", source: str | os.PathLike | nn.Module) -> dict[str, PackedSize]:
        sizes = bnb_sizes(model, self.settings)
        experts = {name for name in sizes if is_fused_experts(model.get_submodule(name.rpartition(".")[0]))}
        if not experts or not self.is_saved:
            return sizes

        if isinstance(source, nn.Module):
            plain = {name for name, weight in source.named_parameters() if _is_like(weight, name, model, experts)}
        elif (names := tensor_names(str(source))) is None:
            plain = set()
            self.notes.append(
                "The experts are taken to be quantized, as the checkpoint's tensors are not at hand. "
                "If stock transformers 5 saved it, they are not, and take their full size."
            )
        else:
            plain = set() if has_quantized_experts(names) else experts
        if plain:
            self.notes.append("The checkpoint's experts are not quantized, and take their full size.")
        return {name: size for name, size in sizes.items() if name not in plain}

    def _compressed_tensors_sizes(
        self, model: "PreTrainedModel", budgets: Mapping[Place, int] | None
    ) -> dict[str, PackedSize]:
        groups = (self.settings.get("config_groups") or {}).values()
        has_fp8 = any(quantized.is_fp8(group.get("weights") or {}) for group in groups)
        keeps_fp8 = has_fp8 and bool(self.settings.get("use_optimized_inference")) and self._keeps_fp8(budgets)
        unpacked = "all but its dense FP8 weights" if keeps_fp8 else "its weights"
        self.notes.append(f"compressed-tensors unpacks {unpacked} by the first pass, so the plan is for that size.")
        return quantized.packed_sizes(model, self.settings | {"use_optimized_inference": keeps_fp8})

    def _keeps_fp8(self, budgets: Mapping[Place, int] | None) -> bool:
        if budgets is not None and not gpus_in(budgets):
            self.notes.append("Without a GPU, FP8 weights are unpacked, so the plan is for that size.")
            return False
        if budgets is None or not are_here(budgets):
            self.notes.append(
                "The GPU is taken to have compute capability 8.9 or more. An older one unpacks FP8 weights, "
                "and then needs up to twice the room for them."
            )
            return True
        # Upstream asks the current GPU, whatever the map.
        major, minor = torch.cuda.get_device_capability()
        if (major, minor) < FP8_CAPABILITY:
            self.notes.append(
                f"With compute capability {major}.{minor}, FP8 weights are unpacked, so the plan is for that size."
            )
            return False
        return True


def _settings_of(config: Any) -> dict[str, Any]:
    if isinstance(config, dict):
        return dict(config)
    options = config.get_loading_attributes() if hasattr(config, "get_loading_attributes") else {}
    return config.to_dict() | options


def _is_like(weight: nn.Parameter, name: str, model: nn.Module, experts: set[str]) -> bool:
    """Whether a loaded weight is one of `experts`, and is as the unquantized `model` has it."""
    return name in experts and weight.is_floating_point() and weight.shape == model.get_parameter(name).shape
