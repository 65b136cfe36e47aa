"""Where TF32 is allowed, a GPU's matrix products round their float32 operands to 10 bits, as tensor cores do."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .places import place_of


# By name, the places of the two factors
FACTORS = dict.fromkeys(["linear", "matmul", "__matmul__", "mm", "bmm"], (0, 1)) | {"addmm": (1, 2), "baddbmm": (1, 2)}
DROPPED_BITS = 13


def applies_to(operation: str) -> bool:
    return operation in FACTORS and torch.backends.cuda.matmul.fp32_precision == "tf32"


def rounding(product: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(product)
    def rounded_product(*args: Any, **kwargs: Any) -> Any:
        factors = FACTORS[product.__name__]
        return product(*(_rounded(arg) if place in factors else arg for place, arg in enumerate(args)), **kwargs)

    return rounded_product


def _rounded(factor: Tensor) -> Tensor:
    if factor.dtype != torch.float32 or place_of(factor) < 0:
        return factor
    values = factor.detach()
    bits = (values.view(torch.int32) + (1 << DROPPED_BITS - 1)) & -(1 << DROPPED_BITS)
    rounded = bits.view(torch.float32)
    return factor + (rounded - values) if factor.requires_grad else rounded
