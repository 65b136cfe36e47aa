"""
Quantized formats. Each has one adapter, which is all that placement knows of it.

A format whose layers hold only plain parameters, such as FP8, GGUF and our packed experts, needs no code for them.
"""

from typing import Any

from torch import nn

from .base import Format, PlainTensors
from .bitsandbytes import FourBit, Int8
from .compressed_tensors import CompressedTensors
from .gptq import Gptq
from .hqq import Hqq
from .mxfp4 import Mxfp4
from .wrappers import Wrappers


FORMATS: list[Format] = [FourBit(), Int8(), Gptq(), Hqq(), Wrappers(), CompressedTensors(), Mxfp4(), PlainTensors()]


def format_of(module: nn.Module) -> Format | None:
    """Of a layer that is more than its parameters' values."""
    return next((each for each in FORMATS if each.packed_tensor(module) is not None), None)


def format_named(settings: Any) -> Format | None:
    """By a quantization config, or the dict of one."""
    method = settings.get("quant_method") if isinstance(settings, dict) else getattr(settings, "quant_method", None)
    return next((each for each in FORMATS if getattr(method, "value", method) in each.methods), None)


def prepare_to_move(module: nn.Module) -> None:
    if (own := format_of(module)) is not None:
        own.prepare_to_move(module)


def require_savable(model: nn.Module) -> None:
    for own in filter(None, map(format_of, model.modules())):
        own.require_savable()


def settle(module: nn.Module) -> None:
    """After a layer's parameters have moved, brings the rest of it along."""
    own = format_of(module)
    packed = None if own is None else own.packed_tensor(module)
    if own is not None and packed is not None and not packed.is_meta:
        own.bring_state(module, packed.device)
