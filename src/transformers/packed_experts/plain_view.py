"""Some of upstream's conversions ask the model for the shape or dtype of their result. They mean the plain one's."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core_model_loading import Concatenate, ConversionOps, MergeModulelist, WeightConverter
from ..quantizers.quantizers_utils import get_module_from_name
from .module import PackedExperts


def show_plain_experts(converter: WeightConverter) -> None:
    """For a converter that runs before the experts are quantized."""
    for index, operation in enumerate(converter.operations):
        # These two ask nothing, and PEFT looks for them by their classes.
        if not isinstance(operation, (MergeModulelist, Concatenate)):
            converter.operations[index] = _WithPlainView(operation)


class _WithPlainView(ConversionOps):
    def __init__(self, operation: ConversionOps) -> None:
        self.operation = operation

    def convert(self, input_dict: dict[str, Any], model: nn.Module, **kwargs: Any) -> dict[str, Any]:
        return self.operation.convert(input_dict, model=_PlainView(model), **kwargs)

    @property
    def reverse_op(self) -> ConversionOps:
        return self.operation.reverse_op


class _PlainView:
    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def get_parameter(self, full_name: str) -> Tensor:
        experts, name = get_module_from_name(self.model, full_name)
        if not isinstance(experts, PackedExperts) or name not in experts.projections:
            return self.model.get_parameter(full_name)
        projection = experts.projections[name]
        shape = (projection.experts, projection.outputs, projection.inputs)
        weight = torch.empty(shape, dtype=projection.dtype, device="meta")
        return weight.mT if experts.is_transposed else weight
