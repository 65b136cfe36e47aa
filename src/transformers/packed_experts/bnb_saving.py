"""
Saves packed experts of bitsandbytes as 4.x did, with a linear layer's tensors for each matrix of each expert.

Where an architecture's checkpoints have fused experts, 4.x did not quantize them. Those are saved as the module holds
them. Stock transformers fails on either layout, as a weight has the wrong shape.
"""

import re
from typing import Any

import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from torch import Tensor, nn

from ..conversion_mapping import get_model_conversion_mapping
from ..core_model_loading import ConversionOps, WeightConverter, WeightRenaming
from .bnb_formats import BnbFormat, EightBit
from .layout import Projection
from .module import packed_experts_in


# 8-bit matrices have their plain shape, so stock 5.x would drop the scales and run. It takes this for one more expert,
# and fails to stack it with the others. 4.x ignores it.
STOPPER = "this_release_cannot_read_quantized_experts"


class SavingConverter(WeightConverter):
    """A save applies the reverse of each converter that the model was loaded with. This one is reversed already."""

    def reverse_transform(self) -> WeightConverter:
        return self


class LoadingConverter(WeightConverter):
    """A save does not reverse it. The layers for multi-token prediction are still loaded through it."""

    def __init__(self, plain: WeightConverter) -> None:
        patterns = plain._original_source_patterns, plain._original_target_patterns
        super().__init__(*patterns, plain.operations, plain.force_cpu)
        self.scope_prefix = plain.scope_prefix
        self.base_model_prefix = plain.base_model_prefix

    def reverse_transform(self) -> WeightRenaming:
        return WeightRenaming("weight", "weight")


def sparing_quantized_linears(model: nn.Module, conversions: list) -> list:
    """
    Some converters fuse or split linear layers. A save would reverse them on the packed bytes, and nothing could load
    the result. Such layers are saved under the names that they have in the model.
    """
    linears = (Linear4bit, Linear8bitLt)
    weights = [f"{path}.weight" for path, module in model.named_modules() if isinstance(module, linears)]
    return [LoadingConverter(entry) if _regroups(entry, weights) else entry for entry in conversions]


def _regroups(conversion: Any, weights: list[str]) -> bool:
    if not isinstance(conversion, WeightConverter):
        return False
    try:
        reverse = conversion.reverse_transform()
    except NotImplementedError:  # that may fail a save, but not the loading
        return False
    return any(reverse.rename_source_key(name)[0] != name for name in weights)


def saving_converters(model: nn.Module, packing: BnbFormat) -> list[SavingConverter]:
    """One for each packed projection. They also keep the model's own converters away from packed values."""
    converters = [entry for entry in get_model_conversion_mapping(model) if isinstance(entry, WeightConverter)]
    found = []
    for path, experts in packed_experts_in(model).items():
        for name, projection in experts.projections.items():
            patterns = {suffix: f"^{re.escape(f'{path}.{name}{suffix}')}$" for suffix in experts.suffixes}
            linears = [] if experts.is_transposed else _names_of_linears(converters, path, projection)
            operation = _Split(path, projection, packing, patterns, linears)
            found.append(SavingConverter(list(patterns.values()), f"{path}.{name}", [operation]))
    return found


def _names_of_linears(converters: list[WeightConverter], path: str, projection: Projection) -> list[str]:
    """What a checkpoint calls each part of one expert, such as "w1" and "w3". Empty if its experts are fused."""
    for converter in converters:
        names = re.findall(r"\*\.(\w+)\.weight$", "\n".join(converter.source_patterns), re.MULTILINE)
        if len(names) == projection.parts and len(converter.target_patterns) == 1:
            if converter.rename_source_key(f"{path}.0.{names[0]}.weight")[0] == f"{path}.{projection.name}":
                return names
    return []


class _Split(ConversionOps):
    def __init__(
        self, path: str, projection: Projection, packing: BnbFormat, patterns: dict[str, str], linears: list[str]
    ) -> None:
        self.path = path
        self.projection = projection
        self.packing = packing
        self.patterns = patterns
        self.linears = linears

    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        stacked = {suffix: input_dict[pattern][0] for suffix, pattern in self.patterns.items()}
        if not self.linears:
            return {f"{self.path}.{self.projection.name}{suffix}": tensor for suffix, tensor in stacked.items()}

        results = {}
        for expert in range(self.projection.experts):
            for index, linear in enumerate(self.linears):
                part = {suffix: tensor[expert, index] for suffix, tensor in stacked.items()}
                for name, tensor in self.packing.to_saved(part, self.projection).items():
                    results[f"{self.path}.{expert}.{linear}.{name}"] = tensor
        if isinstance(self.packing, EightBit) and self.projection.name == "down_proj":
            results[f"{self.path}.{STOPPER}.{self.linears[0]}.weight"] = torch.empty(0, dtype=torch.int8)
        return results
