"""compressed-tensors unpacks a model at its first pass. Before that it removes all hooks, to offload in its own way."""

from functools import partial
from typing import Any

import torch
from torch import nn

from .base import Format


class CompressedTensors(Format):
    methods = ("compressed-tensors",)

    def finish_loading(self, quantizer: Any, model: nn.Module) -> None:
        quantizer.postprocess_model(model)
        quantizer.compressor.decompress_model = partial(_unpack_in_place, quantizer.compressor)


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
