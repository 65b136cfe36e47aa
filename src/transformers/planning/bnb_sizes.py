"""The size of each weight that bitsandbytes quantizes, without bitsandbytes."""

import re
from collections.abc import Iterable
from math import ceil
from typing import TYPE_CHECKING, Any

from torch import nn

from ..pytorch_utils import Conv1D
from ..quantizers.base import HfQuantizer
from ..quantizers.quantizers_utils import should_convert_module
from .matrices import FLOAT32, Matrix, PackedSize, matrices_of


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


# In 4 bits, a block of values shares a scale. Nested, that is a byte, and a block of scales shares a scale in turn.
BLOCK = 64
NESTED_BLOCK = 256
# The tables that say what each code stands for. The nested one comes with an offset.
TABLE = 16 * FLOAT32
NESTED_TABLE = 257 * FLOAT32
# The name of a scale of routed experts in a checkpoint. Some, such as Granite's, are not called experts there.
EXPERT_SCALE = re.compile(r"(\.experts\.|moe\.\w+_(linear|proj)\.).*(absmax|SCB)$")


def bnb_sizes(model: "PreTrainedModel", settings: dict[str, Any]) -> dict[str, PackedSize]:
    """By name, for linear layers and fused experts."""
    if settings.get("load_in_8bit") and settings.get("llm_int8_has_fp16_weight"):
        return {}
    skipped = HfQuantizer.get_modules_to_not_convert(
        model, settings.get("llm_int8_skip_modules"), model._keep_in_fp32_modules
    )
    sizes = {}
    for name, count, matrix in matrices_of(model):
        module = model.get_submodule(matrix.module)
        is_convertible = type(module) is nn.Linear or isinstance(module, Conv1D) or is_fused_experts(module)
        if is_convertible and should_convert_module(matrix.module, skipped):
            sizes[name] = _size(matrix, count, settings, is_fused_experts(module))
    return sizes


def is_fused_experts(module: nn.Module) -> bool:
    """`use_experts_implementation` sets this attribute."""
    return hasattr(module, "is_concatenated")


def has_quantized_experts(tensor_names: Iterable[str]) -> bool:
    """Stock 5.x leaves the experts of a checkpoint plain, with no scales."""
    return any(EXPERT_SCALE.search(name) for name in tensor_names)


def _size(matrix: Matrix, count: int, settings: dict[str, Any], is_fused: bool) -> PackedSize:
    elements = matrix.rows * matrix.columns
    blocks = ceil(elements / BLOCK)
    if settings.get("load_in_8bit"):
        values = elements
        scales = matrix.rows * FLOAT32
    elif settings.get("bnb_4bit_use_double_quant"):
        values = ceil(elements / 2)
        scales = blocks + ceil(blocks / NESTED_BLOCK) * FLOAT32 + TABLE + NESTED_TABLE
    else:
        values = ceil(elements / 2)
        scales = blocks * FLOAT32 + TABLE
    # The scales of fused experts have a row for each, and so are no vectors.
    return PackedSize(count * (values + scales), vectors=0 if is_fused else scales, never_on_disk=count * scales)
