"""The methods that placement adds to `PreTrainedModel`, and those of `nn.Module` that it extends."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .packed_experts.counting import uncounted_parameters
from .placement import moves
from .placement.cpu_packs import drop_packs
from .placement.inputs import wrap_methods_if_placed
from .placement.offload.edits import keeping_places
from .planning.requests import PlacementRequest, forget_placement


class PlacementMixin:
    def set_device_map(
        self: Any,
        device_map: Any,
        max_memory: Any = None,
        offload_folder: Any = None,
        offload_pinned: bool | None = None,
        expert_cache: int | str | None = None,
    ) -> Any:
        """
        Moves the model in place to where [`~PreTrainedModel.from_pretrained`] would load it with these arguments, and
        returns it. After an error, the model is where it was.
        """
        options = {"offload_pinned": offload_pinned, "expert_cache": expert_cache}
        request = PlacementRequest(device_map, max_memory, offload_folder, options)
        settled = request.settle_for_moving(self)
        moves.set_device_map(
            self, settled.device_map, max_memory, offload_folder, settled.offload_pinned, settled.expert_cache
        )
        request.finish(self)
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

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = _whereabouts(self)
        super()._apply(moves.before_conversion(self, fn) if recurse else fn, recurse)  # type: ignore[misc]
        after = _whereabouts(self)
        if after.places != before.places:
            forget_placement(self)
        elif after.dtype != before.dtype:
            drop_packs(self)
        return self


class _Whereabouts(NamedTuple):
    # Only `.to()` and its kin come here, and they gather a model or leave all of it where it is.
    places: tuple[Any, ...]
    dtype: Any


def _whereabouts(model: Any) -> _Whereabouts:
    first = next(model.parameters(), None)
    if first is None:
        return _Whereabouts((), None)
    return _Whereabouts((first.device, "hf_device_map" in vars(model)), first.dtype)
