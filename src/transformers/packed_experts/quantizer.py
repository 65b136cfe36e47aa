"""What the quantizers that pack experts have in common."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..quantizers.base import HfQuantizer
from ..quantizers.quantizers_utils import get_module_from_name, should_convert_module
from .adapters import refuse_adapters_on_packed_experts
from .layout import is_packable, projection_names
from .module import PackedExperts, packed_experts_in, unpack


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


class PacksExperts(HfQuantizer):
    """It comes before one of upstream's quantizers among the bases of a class."""

    def param_needs_quantization(self, model: nn.Module, param_name: str, **kwargs: Any) -> bool:
        module, name = get_module_from_name(model, param_name)
        if isinstance(module, PackedExperts):
            # The loader does not check the shape of a weight for which this is true.
            return not self.pre_quantized and name in module.projections
        return super().param_needs_quantization(model, param_name, **kwargs)

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> float:
        if isinstance(get_module_from_name(model, param_name)[0], PackedExperts):
            return param.element_size()
        return super().param_element_size(model, param_name, param)

    def postprocess_model(self, model: nn.Module, **kwargs: Any) -> Any:
        for experts in packed_experts_in(model).values():
            refuse_adapters_on_packed_experts()
            for weight in experts.parameters(recurse=False):
                weight.requires_grad_(False)
        return super().postprocess_model(model, **kwargs)

    def dequantize(self, model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        if dtype is None and isinstance(model.config.dtype, str):  # a save leaves it so
            dtype = getattr(torch, model.config.dtype)
        return super().dequantize(model, dtype)

    def unpack_experts(self, model: nn.Module, dtype: torch.dtype) -> None:
        for experts in packed_experts_in(model).values():
            unpack(experts, dtype)


def experts_to_pack(model: "PreTrainedModel", skipped: list[str]) -> dict[str, nn.Module]:
    """A module stays plain if `skipped` names it, or one of its projections. So do tied ones, as linears do."""
    tied = {*model.all_tied_weights_keys.keys(), *model.all_tied_weights_keys.values()}
    chosen = {}
    for path, module in model.named_modules():
        if is_packable(module):
            names = [path, *(f"{path}.{name}" for name in projection_names(module))]
            if tied.isdisjoint(names) and all(should_convert_module(name, skipped) for name in names):
                chosen[path] = module
    return chosen
