"""GPTQ and AWQ layers, which GPT-QModel runs. Their weights are buffers, and a kernel keeps more tensors as attributes."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .base import Format, brought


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
                "ExLlama's kernels hold the addresses of their weights, so these cannot be moved or offloaded. Load the "
                'model with another `backend` in its quantization config, such as "marlin", "torch" or "torch_awq".'
            )

    def finish_loading(self, quantizer: Any, model: nn.Module) -> None:
        """A layer's `post_init` repacks its weights for the kernel, which it can do only on the GPU."""
        with ExitStack() as stack:
            for module in model.modules():
                if self.packed_tensor(module) is not None and hasattr(module, "post_init"):
                    vars(module)["post_init"] = partial(_post_init_on_the_gpu, module)
                    stack.callback(vars(module).pop, "post_init")
            quantizer.postprocess_model(model)


def _post_init_on_the_gpu(module: Any, *args: Any, **kwargs: Any) -> None:
    from ..offload.edits import visiting_the_gpu

    with visiting_the_gpu(module):
        type(module).post_init(module, *args, **kwargs)
