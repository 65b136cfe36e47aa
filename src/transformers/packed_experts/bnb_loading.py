"""The operations with which upstream's loader fills packed experts of bitsandbytes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from torch import Tensor, nn

from ..core_model_loading import ConversionOps, WeightConverter
from ..quantizers.quantizers_utils import get_module_from_name
from .bnb_formats import BnbFormat
from .layout import Projection
from .module import PackedExperts


class Quantize(ConversionOps):
    """Quantizes a projection as soon as it is read, and leaves a linear layer to upstream's operation."""

    def __init__(self, packing: BnbFormat, for_linears: ConversionOps) -> None:
        self.packing = packing
        self.for_linears = for_linears

    def convert(self, input_dict: dict[str, Any], model: nn.Module, **kwargs: Any) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        for full_name, value in input_dict.items():
            experts, name = get_module_from_name(model, full_name)
            if not isinstance(experts, PackedExperts):
                results |= self.for_linears.convert({full_name: value}, model=model, **kwargs)
                continue
            weight, projection = _single(value), experts.projections[name]
            weight = weight.mT if experts.is_transposed else weight
            if weight.shape != (projection.experts, projection.outputs, projection.inputs):
                raise ValueError(f"`{full_name}` has another shape in the checkpoint than the config gives it.")
            matrices = (part.contiguous() for matrix in weight for part in matrix.chunk(projection.parts))
            stacked = _stacked(map(self.packing.quantize, matrices), self.packing, projection, weight.device)
            results |= {full_name + suffix: tensor for suffix, tensor in stacked.items()}
        return results


class Deserialize(ConversionOps):
    """
    Upstream's operation for a quantized linear layer. In 4.x a router was one too, but now it has a plain weight, so
    that is dequantized.
    """

    def __init__(self, packing: BnbFormat, for_linears: ConversionOps) -> None:
        self.packing = packing
        self.for_linears = for_linears
        self.hf_quantizer = for_linears.hf_quantizer  # by this the loader knows not to cast the scales

    def convert(
        self, input_dict: dict[str, Any], model: nn.Module, full_layer_name: str, **kwargs: Any
    ) -> dict[str, Tensor]:
        module, _ = get_module_from_name(model, full_layer_name)
        if self.packing.saved_scales not in input_dict or isinstance(module, (Linear4bit, Linear8bitLt)):
            return self.for_linears.convert(input_dict, model=model, full_layer_name=full_layer_name, **kwargs)
        weight = self.packing.dequantize({name: _single(value) for name, value in input_dict.items()})
        return {"weight": weight.to(module.weight.dtype)}


def match_whole_names(converter: WeightConverter) -> None:
    """Or its pattern "weight" would match inside a layer's name, such as `inject_weight`, and lose the scales."""
    converter.compiled_sources = re.compile(rf"(?<!\w)(?:{converter.compiled_sources.pattern})")


class ExpertsConverter(WeightConverter):
    """In the place of a model's converter for a projection. Beside each weight, it collects that weight's scales."""

    def __init__(self, plain: WeightConverter, packing: BnbFormat, saved_names: list[str]) -> None:
        patterns = []
        for source in plain.source_patterns:
            is_linear = source.endswith(".weight") and "*" in source
            patterns += [source.removesuffix("weight") + name for name in saved_names] if is_linear else [source]
        super().__init__(patterns, list(plain.target_patterns), [_Stack(plain, packing, saved_names)], plain.force_cpu)
        self.scope_prefix = plain.scope_prefix
        self.base_model_prefix = plain.base_model_prefix
        self.plain = plain

    def reverse_transform(self) -> WeightConverter:
        """For the layers that stayed plain."""
        return self.plain.reverse_transform()


class _Stack(ConversionOps):
    supports_many_to_many = True

    def __init__(self, plain: WeightConverter, packing: BnbFormat, saved_names: list[str]) -> None:
        self.plain = plain
        self.packing = packing
        self.saved_names = saved_names

    def convert(
        self, input_dict: dict[str, Any], model: nn.Module, full_layer_name: str, **kwargs: Any
    ) -> dict[str, Tensor]:
        experts, name = get_module_from_name(model, full_layer_name)
        if not isinstance(experts, PackedExperts):
            kwargs["source_patterns"] = self.plain.source_patterns
            for operation in self.plain.operations:
                input_dict = operation.convert(input_dict, model=model, full_layer_name=full_layer_name, **kwargs)
            return input_dict
        if not any("*" in pattern for pattern in input_dict):  # it was saved as the module holds it
            [[codes]] = input_dict.values()
            return {full_layer_name: codes}

        projection = experts.projections[name]
        if len(self.plain.source_patterns) != projection.parts or len(self.plain.target_patterns) != 1:
            raise ValueError(f"Quantized tensors for each expert cannot be loaded into `{full_layer_name}`.")
        parts = [self._by_expert(input_dict, source, projection) for source in self.plain.source_patterns]
        matrices = [saved for of_one_expert in zip(*parts) for saved in of_one_expert]
        stacked = _stacked(matrices, self.packing, projection, matrices[0]["weight"].device)
        return {full_layer_name + suffix: tensor for suffix, tensor in stacked.items()}

    def _by_expert(self, collected: dict[str, Any], source: str, projection: Projection) -> list[dict[str, Tensor]]:
        """The loader has a list for each name, in the order of the experts."""
        by_name = {}
        for name in self.saved_names:
            # An empty tensor is the one with which `bnb_saving` stops other releases.
            tensors = [tensor for tensor in collected.get(source.removesuffix("weight") + name, ()) if tensor.numel()]
            if len(tensors) == projection.experts:
                by_name[name] = tensors
            elif tensors or name in ("weight", self.packing.saved_scales):
                raise ValueError(
                    f"The checkpoint has `{name}` for {len(tensors)} of the {projection.experts} matrices `{source}`. "
                    "The experts of a layer must all be quantized, or none."
                )
        return [dict(zip(by_name, tensors)) for tensors in zip(*by_name.values())]


def _stacked(
    matrices: Iterable[Mapping[str, Tensor]], packing: BnbFormat, projection: Projection, device: torch.device
) -> dict[str, Tensor]:
    """`matrices` has the saved tensors of each part of the first expert, then of the second, and so on."""
    stacked = packing.empty(projection, device)
    for index, saved in enumerate(matrices):
        for suffix, tensor in packing.from_saved(saved, projection).items():
            place = stacked[suffix][divmod(index, projection.parts)]
            if (tensor.shape, tensor.dtype) != (place.shape, place.dtype):
                raise ValueError(f"An expert's `{projection.name}{suffix}` has the wrong shape or dtype.")
            place.copy_(tensor)
    return stacked


def _single(value: Tensor | list[Tensor]) -> Tensor:
    return value[0] if isinstance(value, list) else value
