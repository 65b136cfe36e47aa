"""The cache of a layer whose experts are rows of a few tensors. The layer runs on a view that has only some rows."""

from abc import abstractmethod
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from ...utils import logging
from ..refusals import No
from .base import Forward, LayerCache, view_with
from .slots import Rows, Slots
from .turns import Turns


logger = logging.get_logger(__name__)


class StackedCache(LayerCache):
    def __init__(self, turns: Turns, size: int) -> None:
        super().__init__(turns)
        self.size = size
        self._slots: Slots | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_slots": None}

    @staticmethod
    def weights_of(module: nn.Module) -> dict[str, Tensor]:
        """The tensors that have the experts' rows."""
        return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))

    @classmethod
    def has_rows(cls, module: Any) -> bool:
        """Whether the module reads an expert from rows of `weights_of` alone. A view can replace no other tensor."""
        for part in module.modules():
            is_pruned = any(isinstance(value, Tensor) and value.ndim > 1 for value in vars(part).values())
            if is_pruned or "parametrizations" in part._modules:
                return False
        lengths = {len(weight) if weight.ndim else 0 for weight in cls.weights_of(module).values()}
        if has_interface(module):
            return lengths == {module.num_experts}
        return bool(lengths) and all(length and length % module.num_experts == 0 for length in lengths)

    def serves(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> bool:
        if not super().serves(module, args, kwargs):
            return False
        if self.has_rows(module):
            return True
        logger.warning_once(
            f"The experts in {type(module).__name__} are not cached while they are pruned, or have a tensor without a "
            "row for each expert. Make any pruning permanent with `prune.remove`, or leave `expert_cache` out."
        )
        return False

    @property
    def held_bytes(self) -> int:
        return 0 if self._slots is None else sum(rows.nbytes for rows in self._slots.rows.values())

    def release(self) -> None:
        self._slots = None

    def prepare(self, module: nn.Module) -> None:
        self._fit_slots(module)
        if self._slots is not None:
            self._slots.forget_if_changed(self.weights_of(module))

    def _fit_slots(self, module: Any) -> None:
        weights = self.weights_of(module)
        if not self.has_rows(module):
            self.release()
        elif self._slots is None or not self._slots.suit(weights):
            self.release()
            self._slots = Slots(weights, module.num_experts, self.size, self.turns.gpu, self.turns.tally)
            if not self._slots.count:
                logger.warning_once(
                    "The experts have grown, as by a cast or `dequantize()`, and their cache now holds none. Give "
                    "`set_device_map` a larger `expert_cache`."
                )

    def whereabouts(self, module: nn.Module) -> Hashable:
        return None if self._slots is None else self._slots.whereabouts(self.weights_of(module))

    def distrust(self) -> None:
        if self._slots is not None:
            self._slots.distrust()

    def why_the_host_waits(self, module: nn.Module) -> No | None:
        with self.turns.take():
            self._fit_slots(module)
            return None if self._slots is None else self._slots.why_the_host_waits

    def _run(self, forward: Forward, module: nn.Module, args: tuple) -> Any:
        # A replayed step prepares only at its start, and goes on after an error in one of its trials.
        if self._slots is None or not self._slots.is_trusted:
            self.prepare(module)
        assert self._slots is not None
        try:
            return self._run_on(self._slots, forward, module, *args)
        except BaseException:
            self.distrust()
            raise

    @abstractmethod
    def _run_on(self, slots: Slots, forward: Forward, module: nn.Module, /, *args: Any) -> Any: ...


def has_interface(module: nn.Module) -> bool:
    """Whether it has the settings of upstream's `ExpertsInterface`."""
    return {"has_gate", "is_concatenated"} <= vars(module).keys()


def view_of_rows(module: Any, rows: Rows, experts: Tensor) -> Any:
    """A module whose experts are `rows`. `experts` has the number of each in the original."""
    view = view_with(module, {name: tensor.flatten(0, 1) for name, tensor in rows.items()})
    vars(view)["num_experts"] = len(experts)
    if getattr(module, "has_post_expert_norm", False):  # which may have a weight for each expert

        def apply_norm(states: Tensor, ids: Tensor) -> Tensor:
            originals = experts.to(ids.device).clamp(0, module.num_experts - 1)
            return module._apply_post_expert_norm(states, originals[ids])

        vars(view)["_apply_post_expert_norm"] = apply_norm
    return view
