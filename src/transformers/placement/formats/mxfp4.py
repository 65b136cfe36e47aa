"""MXFP4 experts under the Hub's Triton kernels. Our own packed experts hold plain parameters."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .base import Format


class Mxfp4(Format):
    methods = ("mxfp4",)

    def packed_tensor(self, module: nn.Module) -> Tensor | None:
        """The bias, since the weights are objects of the kernels'."""
        is_swizzled = vars(module).get("gate_up_proj_precision_config") is not None
        return module._parameters.get("gate_up_proj_bias") if is_swizzled else None

    def prepare_to_move(self, module: nn.Module) -> None:
        raise ValueError(
            "The Hub's MXFP4 kernels have laid these experts out for their GPU, so they cannot be moved. Load the "
            "model with the device map that you want."
        )

    def entries_to_reveal(self, quantizer: Any, offloaded: list[str], pins: bool, files: Sequence[str]) -> list[str]:
        """Offloaded experts do without those kernels."""
        return offloaded
