"""GPTQ and AWQ layers, which GPT-QModel runs. Their weights are buffers, and some tensors are attributes."""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...utils import logging
from .base import Format, brought


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel


logger = logging.get_logger(__name__)
# ExLlama's C++ objects hold the addresses of the weights.
HANDLES = ("q_handle", "q4")


class Gptq(Format):
    methods = ("gptq", "awq")
    has_weights_in_buffers = True

    def packed_tensor(self, module: nn.Module) -> Tensor | None:
        if "qweight" in module._buffers:
            return module._buffers["qweight"]
        return module._parameters.get("qweight")

    def bring_state(self, module: nn.Module, device: torch.device) -> None:
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and not value.is_meta:
                vars(module)[name] = brought(value, device)

    def unshare_state(self, view: nn.Module) -> None:
        vars(view).pop("dequantize_weight", None)  # compiled, and bound to the layer itself

    def prepare_to_move(self, module: nn.Module) -> None:
        if "exllama" in type(module).__name__.lower() or any(vars(module).get(name) for name in HANDLES):
            raise ValueError(
                "ExLlama's kernels hold the addresses of their weights, so these cannot be moved or offloaded. "
                'Load the model with another `backend` in its config, such as "marlin", "torch" or "torch_awq".'
            )

    def finish_loading(self, quantizer: Any, model: "PreTrainedModel") -> None:
        """A layer's `post_init` repacks its weights for the kernel, which it can do only on the GPU."""
        layers: list[Any] = [module for module in model.modules() if self.packed_tensor(module) is not None]
        shapes = [layer.qweight.shape for layer in layers]
        with ExitStack() as stack:
            for layer in layers:
                vars(layer)["post_init"] = partial(_post_init_on_the_gpu, layer)
                stack.callback(vars(layer).pop, "post_init")
            quantizer.postprocess_model(model)

        # A save writes the layers as they are now, so its config must say what they have become.
        if shapes != [layer.qweight.shape for layer in layers]:
            quantizer.is_serializable = _says_why_it_cannot_be_saved
        settings = model.config.quantization_config
        if settings.format == "gptq" and any(layer.qzero_format() == 2 for layer in layers):
            settings.format = "gptq_v2"


def _says_why_it_cannot_be_saved() -> bool:
    logger.warning('The kernel has repacked these weights. To save them, load them with the "torch" backend.')
    return False


def _post_init_on_the_gpu(module: Any, *args: Any, **kwargs: Any) -> None:
    from ..offload.edits import visiting_the_gpu

    with visiting_the_gpu(module):
        type(module).post_init(module, *args, **kwargs)
