"""What a packed format must provide, and the shapes that it is asked to hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn


# The tensors of a projection go by their suffixes to its name. The quantized values have the name itself.
CODES = ""


@dataclass(frozen=True)
class Projection:
    """One of the two stacks of matrices in a layer's experts. A matrix is (outputs, inputs), as in `nn.Linear`."""

    name: str
    experts: int
    outputs: int
    inputs: int
    # Gate and up are two parts, one above the other. Each has scales of its own.
    parts: int
    # Of the plain weight
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return self.experts * self.outputs * self.inputs

    @property
    def part_shape(self) -> tuple[int, int]:
        return self.outputs // self.parts, self.inputs


class Format(Protocol):
    """All its tensors are integers, scales too, so that no cast of the model can round them."""

    @property
    def compute_dtype(self) -> torch.dtype | None:
        """None stands for the dtype of the hidden states."""

    def empty(self, projection: Projection, device: torch.device | str) -> dict[str, Tensor]:
        """The tensors by suffix, each with a row per expert."""

    def unpack(self, rows: Mapping[str, Tensor], projection: Projection, dtype: torch.dtype) -> Tensor:
        """The matrices of the experts whose rows are given: (experts, outputs, inputs). It never waits for the GPU."""


def is_packable(module: nn.Module) -> bool:
    """Whether these are plain experts of a class that has upstream's `use_experts_implementation`."""
    if not {"has_gate", "is_transposed", "is_concatenated"} <= vars(module).keys():
        return False
    weights = [module._parameters.get(name) for name in projection_names(module)]
    return all(weight is not None and weight.ndim == 3 and weight.is_floating_point() for weight in weights)


def projection_names(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def projections_of(plain: nn.Module) -> dict[str, Projection]:
    projections = {}
    for name in projection_names(plain):
        weight = plain.get_parameter(name)
        experts, outputs, inputs = weight.mT.shape if plain.is_transposed else weight.shape
        parts = 2 if name == "gate_up_proj" else 1
        projections[name] = Projection(name, experts, outputs, inputs, parts, weight.dtype)
    return projections
