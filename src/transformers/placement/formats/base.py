"""What an adapter says of its format."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..call_record import count_copied_bytes


class Format:
    """A layer's *state* is what it keeps outside its parameters and buffers, such as scales. torch leaves it."""

    # The `quant_method` of its configs.
    methods: tuple[str, ...] = ()
    # Whether a layer's saved buffers are its weights, and so are offloaded.
    has_weights_in_buffers = False
    # Whether PEFT merges an adapter by quantizing a new layer, which takes the place of the old one.
    is_replaced_by_a_merge = False

    def packed_tensor(self, module: nn.Module) -> Tensor | None:
        """The tensor beside which the state belongs, or None if `module` is no layer of this format."""
        return None

    def bring_state(self, module: nn.Module, device: torch.device) -> None:
        """In place."""

    def unshare_state(self, view: nn.Module) -> None:
        """For a shallow copy of a layer, so that `bring_state` and a call leave the layer itself alone."""

    def prepare_to_move(self, module: nn.Module) -> None:
        """Undoes a layout that only the present device can read, or raises a `ValueError` if it cannot move."""

    def complete_merged(self, old: nn.Module, new: nn.Module) -> None:
        """Gives `new` what PEFT has left out of the layer that it made in the place of `old`."""

    def require_savable(self) -> None:
        """Raises a `ValueError` if `from_pretrained` would misread what `save_pretrained` writes of such a layer."""

    def adapt_quantizer(self, quantizer: Any) -> None:
        """Before it replaces any layer."""

    def entries_to_reveal(self, quantizer: Any, offloaded: list[str], pins: bool, files: Sequence[str]) -> list[str]:
        """The offloaded entries that upstream's quantizer must know of. It takes the rest for a GPU's."""
        return []

    def finish_loading(self, quantizer: Any, model: nn.Module) -> None:
        """The quantizer's last step, on a model that has been placed."""
        quantizer.postprocess_model(model)


class PlainTensors(Format):
    methods = ("fp8", "gguf")


def brought(tensor: Tensor, device: torch.device) -> Tensor:
    """On `device`, and no mapping of the checkpoint any more."""
    if tensor.device != device:
        count_copied_bytes(tensor.nbytes)
    return tensor.to(device, copy=is_mapped(tensor))


def is_mapped(tensor: Tensor) -> bool:
    """torch can resize only the memory that it has allocated."""
    return tensor.is_cpu and not tensor.untyped_storage().resizable()
