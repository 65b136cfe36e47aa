"""
The arguments with which `from_pretrained` and `set_device_map` are asked for a placement.

`modeling_utils` imports this, and the planner builds models. So the planner is imported where it is first needed.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from ..placement import choices as chosen
from ..placement.call_record import forget_calls
from ..placement.choices import EXPERT_CACHING, PINNING, REPLAY, Choices
from ..placement.cpu_packs import drop_packs
from ..placement.expert_cache.sizing import cache_size
from ..placement.plan_files import is_file_name, read_device_maps
from ..placement.planned_maps import PlannedMap
from ..placement.refusals import No
from ..placement.suggestions import near_words


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel

PLANNED = "planned"
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
NOT_PINNED = No("it was placed with `offload_pinned=False`", "Leave that out")
NOT_CACHED = No("it was placed with `expert_cache=0`", "Leave that out")


class ComingDraft(NamedTuple):
    """A draft that is loaded next, and its device if the user gave one. A pipeline passes it as `_coming_draft`."""

    name: str
    device: Any


class Settled(NamedTuple):
    device_map: Any
    offload_pinned: Any
    expert_cache: int  # in bytes


def is_planned(device_map: object) -> bool:
    return isinstance(device_map, str) and device_map.strip().lower() == PLANNED


class PlacementRequest:
    """
    First it reads the arguments, then it `settle`s them for a model, and it `finish`es once the weights are in place.

    Attributes:
        device_map: For upstream's checks, which see "auto" in place of "planned".
    """

    def __init__(self, device_map: Any, max_memory: Any, offload_folder: Any, options: dict[str, Any]) -> None:
        """It takes our own arguments out of `options`."""
        self._max_memory = max_memory
        self._offload_folder = offload_folder
        self._offload_pinned = options.pop("offload_pinned", None)
        if self._offload_pinned not in (True, False, None):
            raise ValueError(f"`offload_pinned` must be True or False, but is {self._offload_pinned!r}.")
        expert_cache = options.pop("expert_cache", None)
        self._expert_cache = None if expert_cache is None else cache_size(expert_cache)

        device_map = _spelled_out(device_map)
        self._is_planned = is_planned(device_map)
        self._draft: ComingDraft | None = options.pop("_coming_draft", None)
        self._choices = device_map.choices if isinstance(device_map, PlannedMap) else None
        self.device_map = "auto" if self._is_planned else device_map

    def settle_for_loading(
        self, device_map: Any, model_class: Any, config: Any, name: Any, dtype: Any, quantization: Any, adapter: Any
    ) -> Settled:
        """`device_map` is `self.device_map` after upstream's checks. `adapter` is the folder of one, or None."""
        if self._is_planned:
            from .empty_model import Unloaded

            source = Unloaded(model_class, config, str(name or model_class.__name__), adapter)
            main_dtype = dtype.get("") if isinstance(dtype, dict) else dtype
            device_map = self._plan(source, dtype=main_dtype, quantization_config=quantization)
        return self._settled(device_map)

    def settle_for_moving(self, model: "PreTrainedModel") -> Settled:
        return self._settled(self._plan(model) if self._is_planned else self.device_map)

    def finish(self, model: "PreTrainedModel") -> None:
        forget_placement(model)
        if self._choices is not None:
            from .cpu_choices import with_cpu_kernel

            chosen.adopt(model, with_cpu_kernel(model, self._choices))
        elif isinstance(self.device_map, str) and self.device_map in STRATEGIES:
            from .hints import hint_at_planned

            hint_at_planned(model, self.device_map, self._max_memory, self._offload_folder)

    def _plan(self, source: Any, **settings: Any) -> PlannedMap:
        from .checked import budgets_here, default_length, plan_here
        from .planner import left_beside_draft

        loaded = [source] if isinstance(source, nn.Module) else []
        budgets = budgets_here(self._max_memory, self._offload_folder, loaded)
        max_length = default_length(source.config)
        draft = None
        if self._draft is not None:
            if settings["dtype"] in (None, "auto"):  # a pipeline casts its draft to the target's
                settings["dtype"] = source.config.dtype
            if self._draft.device is None:
                draft = self._draft.name
            else:
                draft_map = {"": self._draft.device}
                budgets = left_beside_draft(self._draft.name, draft_map, budgets, max_length, settings["dtype"])

        settings |= {"offload_pinned": self._offload_pinned, "expert_cache": self._expert_cache}
        device_map = plan_here(source, draft, budgets, max_length=max_length, **settings).device_map
        self._choices = device_map.choices
        return device_map

    def _settled(self, device_map: Any) -> Settled:
        """An explicit argument wins over a plan's choice."""
        if self._choices is not None:
            self._choices = self._without_what_is_ruled_out(self._choices, device_map)
        choices = self._choices or Choices()
        expert_cache = (choices.expert_cache or 0) if self._expert_cache is None else self._expert_cache
        offload_pinned = bool(self._offload_pinned or choices.offload_pinned or expert_cache)
        return Settled(device_map, offload_pinned, expert_cache)

    def _without_what_is_ruled_out(self, choices: Choices, device_map: Any) -> Choices:
        from .checked import failed_checks, warn_of

        if self._offload_pinned is False:
            choices = _without(choices, {PINNING: NOT_PINNED})
        if self._expert_cache == 0:
            choices = _without(choices, {EXPERT_CACHING: NOT_CACHED})
        failures = failed_checks(choices, device_map)
        if self._offload_pinned or self._expert_cache:
            failures.pop(PINNING, None)
        if self._expert_cache:
            failures.pop(EXPERT_CACHING, None)
        warn_of(failures)
        return _without(choices, failures)


def forget_placement(model: nn.Module) -> None:
    """Drops all that belonged to the placement that `model` has left."""
    chosen.forget(model)
    drop_packs(model)
    forget_calls(model)


def _spelled_out(device_map: Any) -> Any:
    """A plan and a file become their maps."""
    if is_file_name(device_map):
        return read_device_maps(device_map.strip() if isinstance(device_map, str) else device_map)[0]
    is_misspelt = (
        isinstance(device_map, str) and not is_planned(device_map) and near_words(device_map, ["plan", PLANNED])
    )
    if is_misspelt:
        raise ValueError(f"{device_map!r} is no device map. Did you mean {PLANNED!r}?")
    return getattr(device_map, "device_map", device_map)


def _without(choices: Choices, reasons: dict[str, No]) -> Choices:
    if PINNING in reasons:  # a cache needs it too
        reasons = {EXPERT_CACHING: reasons[PINNING]} | reasons
    return replace(
        choices,
        offload_pinned=choices.offload_pinned and PINNING not in reasons,
        expert_cache=None if EXPERT_CACHING in reasons else choices.expert_cache,
        use_cuda_graph=choices.use_cuda_graph and REPLAY not in reasons,
        left_off=choices.left_off | reasons,
    )
