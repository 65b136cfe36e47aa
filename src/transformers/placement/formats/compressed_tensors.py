"""compressed-tensors unpacks a model at its first pass. It would first remove all hooks, to offload by itself."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .base import Format


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel


class CompressedTensors(Format):
    methods = ("compressed-tensors",)

    def adapt_quantizer(self, quantizer: Any) -> None:
        quantizer.compressor.decompress_model = partial(_unpack_in_place, quantizer.compressor)
        quantizer.param_element_size = _element_size_once_unpacked


def _element_size_once_unpacked(model: "PreTrainedModel", name: str, weight: Tensor) -> float:
    """So that "auto" leaves room for the first pass."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    is_compressed = getattr(module, "quantization_status", None) == "compressed" and isinstance(module, nn.Linear)
    if not is_compressed or leaf not in ("weight", "weight_packed"):
        return weight.element_size()
    return module.in_features * module.out_features * model.config.dtype.itemsize / weight.numel()


def _unpack_in_place(compressor: Any, model: nn.Module) -> None:
    """One layer at a time, and each where it lies."""
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.quantization import QuantizationStatus

    from ..offload.edits import replacing_a_layers_weights

    has_its_offloading = any(type(module._parameters) is not dict for module in model.modules())
    if has_its_offloading or torch.distributed.is_initialized():
        return type(compressor).decompress_model(compressor, model)
    for module in model.modules():
        if getattr(module, "quantization_status", None) == QuantizationStatus.COMPRESSED:
            with torch.inference_mode(False), replacing_a_layers_weights(module):
                decompress_module(module, compressor.force_compression_format)
    compressor.quantization_config.quantization_status = QuantizationStatus.DECOMPRESSED
    compressor.remove_decompression_hook(model)
