"""The methods that placement adds to `PreTrainedModel`, and those of `nn.Module` that it extends."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..packed_experts.counting import uncounted_parameters
from . import moves
from .inputs import wrap_methods_if_placed
from .offload.edits import keeping_places


class PlacementMixin:
    def set_device_map(
        self,
        device_map: Any,
        max_memory: Any = None,
        offload_folder: Any = None,
        offload_pinned: bool = False,
        expert_cache: int | str | None = None,
    ) -> Any:
        """
        Moves the model in place to where [`~PreTrainedModel.from_pretrained`] would load it with these arguments, and
        returns it. After an error, the model is where it was.
        """
        moves.set_device_map(self, device_map, max_memory, offload_folder, offload_pinned, expert_cache)
        return self

    def load_state_dict(self: Any, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """As `nn.Module`'s. With `assign`, a placed model's new weights go where the old ones were."""
        with keeping_places(self, enabled=assign):
            return super().load_state_dict(state_dict, strict=strict, assign=assign)  # type: ignore[misc]

    def num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Counts the parameters, or only the trainable ones. Quantized weights count as they would unpacked."""
        counted = super().num_parameters(only_trainable, exclude_embeddings)  # type: ignore[misc]
        return counted if only_trainable else counted + uncounted_parameters(self)

    def __dir__(self) -> list[str]:
        """Libraries read every name that it lists, and a model has these two only once it is placed."""
        unset = {"hf_device_map", "_hf_hook"} - vars(self).keys()
        return [name for name in super().__dir__() if name not in unset]

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        wrap_methods_if_placed(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(moves.before_conversion(self, fn) if recurse else fn, recurse)  # type: ignore[misc]
