"""A model has as many parameters with its experts packed as without."""

from torch import nn

from .module import packed_experts_in


def uncounted_parameters(model: nn.Module) -> int:
    """What a sum over the tensors lacks: a byte may hold two values, and a scale is no parameter."""
    return sum(
        projection.size - sum(tensor.numel() for tensor in experts.stack(name).tensors.values())
        for experts in packed_experts_in(model).values()
        for name, projection in experts.projections.items()
    )
