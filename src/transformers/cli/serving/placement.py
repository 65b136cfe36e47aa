"""Loads a served model and its draft where the flags say."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...placement.parsed_map import DeviceMap, main_among
from ...placement.places import Place
from ...planning.checked import budgets_here, default_length, plan_here
from ...planning.empty_model import GENERATING, EmptyModel
from ...planning.plan import PlacementPlan
from ...planning.planner import left_beside_draft, plan_placement
from ...planning.requests import PLANNED
from ...utils import CONFIG_NAME, cached_file, logging
from ..options import OptionError, blaming
from ..serve_flags import Flags
from .draft_loading import draft_tokenizer, load_draft, require_fit, require_language_model, try_out
from .drafting import ServedDraft
from .model_manager import ModelLoader
from .utils import GenerationState, parse_model_id


if TYPE_CHECKING:
    from ...configuration_utils import PreTrainedConfig
    from ...modeling_utils import PreTrainedModel


logger = logging.get_logger(__name__)


class _Maps(NamedTuple):
    """Where a target and its draft go."""

    target: dict[str, Place] | str  # a map, or a strategy such as "auto"
    draft: dict[str, Place] | None
    budgets: dict[Place, int] | None  # if `from_pretrained` is still to apply them


class Placement:
    """
    Made in the server's process, which checks all that configs can tell and leaves the GPUs alone. Each model's
    process gets a copy, and calls `load`. The draft lives in that process, so it is unloaded with its target.
    """

    def __init__(self, flags: Flags, loader: ModelLoader, state: GenerationState, force_model: str | None) -> None:
        flags.refuse_conflicts(loader.device)
        self.flags = flags
        self.loader = loader
        self.state = state
        self.is_forced = force_model is not None
        self.budgets = flags.budgets()
        self.expert_cache = flags.cache_size()
        self.device_map, self.draft_map = flags.maps(loader.device)
        self.is_planned = self.device_map == PLANNED
        self.draft_flag = f"--assistant-model {flags.assistant_model}"
        self.map_flag = f"--device-map {flags.device_map}"

        empty_draft = None
        if flags.assistant_model is not None:
            with blaming(self.draft_flag, Exception):
                require_language_model(_config(loader, flags.assistant_model))
                empty_draft = _empty_model(loader, flags.assistant_model)
            self._check_map(empty_draft, self.draft_map, f"{self.map_flag}, for the draft")
        if force_model is not None:
            self._check_target(force_model, empty_draft)

    def load(self, model_id: str, processor: Any, **progress: Any) -> "PreTrainedModel":
        """Loads the model, and attaches the draft if it can take it."""
        draft_id = self._draft_id_for(model_id)
        device_map, draft_map, budgets = self._choose_maps(model_id, draft_id)

        # The draft comes first, so that an automatic map sees only the memory that it leaves.
        draft = None
        if draft_id is not None:
            draft_map = draft_map or {"": _main_device(device_map, budgets)}
            draft = self._load_draft(draft_id, draft_map, progress)
            if budgets:
                budgets = _left_beside_draft(budgets, draft, draft_map)
        model = self._load_target(model_id, device_map, budgets, progress)

        if self.flags.assistant_model is not None or self.flags.prompt_lookup:
            model.served_draft = ServedDraft()
        if self.flags.prompt_lookup:
            model.served_draft = self._lookup_for(model, model_id)
        if draft_id is not None:
            with self._trying_draft(model_id):
                model.served_draft = self._paired(model, processor, draft, draft_id)
        if self.flags.use_cuda_graph and model.can_generate():
            model.generation_config.use_cuda_graph = True
        return model

    def _lookup_for(self, model: "PreTrainedModel", model_id: str) -> ServedDraft:
        try:
            require_language_model(model.config)
            require_fit(model, None)
        except ValueError as error:
            logger.warning(f"{model_id} is served without `--prompt-lookup`: {error} Leave that flag out for it.")
            return ServedDraft()
        return ServedDraft(is_seeded=self.state.seed is not None, looks_up=True)

    def _draft_id_for(self, model_id: str) -> str | None:
        """The draft's name, or None if there is no draft or this model cannot take one."""
        if self.flags.assistant_model is None:
            return None
        draft_id = None
        with self._trying_draft(model_id):
            require_language_model(_config(self.loader, model_id))
            draft_id = self.flags.assistant_model
        return draft_id

    def _load_draft(self, draft_id: str, device_map: dict[str, Place], progress: dict[str, Any]) -> "PreTrainedModel":
        options = dict(progress)
        if self.flags.offload_pinned and len(device_map) > 1:
            options["offload_pinned"] = True
        with blaming(self.draft_flag, Exception):
            return load_draft(self.loader, draft_id, device_map, **options)

    def _load_target(
        self,
        model_id: str,
        device_map: dict[str, Place] | str,
        budgets: dict[Place, int] | None,
        progress: dict[str, Any],
    ) -> "PreTrainedModel":
        options: dict[str, Any] = {}
        if self.flags.offload_pinned:
            options["offload_pinned"] = True
        if budgets:
            options["max_memory"] = budgets
        if self.expert_cache is not None:
            options["expert_cache"] = self.expert_cache
        errors_of_the_map = ValueError if self.flags.device_map else ()
        with blaming(self.map_flag, errors_of_the_map):
            return self.loader._load_model(model_id, device_map=device_map, **progress, **options)

    def _check_target(self, model_id: str, empty_draft: "PreTrainedModel | None") -> None:
        """Raises each error of loading this model that its config can foretell."""
        draft_id = self.flags.assistant_model
        config = _config(self.loader, model_id)
        self.state.context_length(config)
        target = None
        if draft_id or self.flags.device_map:
            target = _empty_model(self.loader, model_id)
        self._check_map(target, self.device_map, self.map_flag)
        if draft_id is not None:
            with self._trying_draft(model_id):
                require_language_model(config)
                if target is not None and empty_draft is not None:
                    require_fit(target, empty_draft)
        if self.budgets:
            self._choose_maps(model_id, draft_id, may_use_gpus=False)

    def _check_map(
        self, model: "PreTrainedModel | None", device_map: dict[str, Place] | str | None, flag: str
    ) -> None:
        if model is not None and isinstance(device_map, dict):
            with blaming(flag):
                DeviceMap.parse(model, device_map)

    def _choose_maps(self, model_id: str, draft_id: str | None, may_use_gpus: bool = True) -> _Maps:
        """Plans the maps if the flags ask for that and the planner knows both models. Otherwise theirs stand."""
        unplanned = _Maps(self.device_map, self.draft_map, self.budgets)
        if not self.is_planned and (not self.budgets or self.device_map != "auto"):
            return unplanned
        target = _plannable(self.loader, model_id)
        draft = _plannable(self.loader, draft_id) if draft_id else None
        if target is None or (draft_id and draft is None):
            return unplanned

        try:
            plan = self._plan(target, draft, _config(self.loader, model_id), may_use_gpus)
        except ValueError as error:
            message = str(error).replace("max_length=", "--max-model-len ")
            message = message.replace("`assistant_device`", "--assistant-device")
            raise OptionError(f"{'--max-memory' if self.budgets else '--device planned'}: {message}") from error
        if "cpu" in plan.free() and self.flags.prefix_cache is None:
            self.state.prefix_cache_size = max(min(self.flags.prefix_cache_size(), plan.free()["cpu"]), 0)
        return _Maps(plan.device_map, self.draft_map or plan.assistant_device_map, budgets=None)

    def _plan(self, target: str, draft: str | None, config: "PreTrainedConfig", may_use_gpus: bool) -> PlacementPlan:
        is_checked = self.is_planned and may_use_gpus
        budgets = budgets_here(self.budgets, None, []) if is_checked else self.budgets
        assert budgets is not None
        budgets = self._beside_prefixes(budgets)
        max_length = self.state.max_model_len or default_length(config)
        if draft and self.draft_map:
            budgets = left_beside_draft(draft, self.draft_map, budgets, max_length, self.loader.dtype)
            draft = None

        settings = {
            "max_length": max_length,
            "dtype": self.loader.dtype,
            "quantization_config": self.loader.get_quantization_config(),
            "expert_cache": self.expert_cache,
            "offload_pinned": self.flags.offload_pinned or None,
            "use_cuda_graph": (self.flags.use_cuda_graph or None) if self.is_planned else self.flags.use_cuda_graph,
        }
        plan = (plan_here if is_checked else plan_placement)(target, draft, budgets, **settings)
        if not self.is_planned:  # "auto" pins only by a flag, or for a cache of experts
            plan.device_map.choices = replace(plan.device_map.choices, offload_pinned=False)
        return plan

    def _beside_prefixes(self, budgets: dict[Place, int]) -> dict[Place, int]:
        """A size that the flag gives comes first. The default takes only the RAM that the plan leaves."""
        if "cpu" not in budgets or self.flags.prefix_cache is None or self.state._continuous_batching:
            return budgets
        left = budgets["cpu"] - self.flags.prefix_cache_size()
        if left <= 0:
            raise OptionError(f"--prefix-cache {self.flags.prefix_cache} takes all the RAM that --max-memory gives.")
        return budgets | {"cpu": left}

    def _paired(
        self, model: "PreTrainedModel", processor: Any, draft: "PreTrainedModel", draft_id: str
    ) -> ServedDraft:
        """Checks that the two work together, and returns the draft as it is served."""
        require_fit(model, draft)
        tokenizer = draft_tokenizer(self.loader, draft_id, draft.config, model.config, processor)
        served = ServedDraft(draft, tokenizer, is_seeded=self.state.seed is not None)
        try_out(served, model, processor)
        return served

    @contextmanager
    def _trying_draft(self, model_id: str) -> Iterator[None]:
        """A model that is loaded on demand is served even if it cannot take the draft."""
        try:
            yield
        except Exception as error:
            if self.is_forced:
                raise OptionError(f"{self.draft_flag} cannot draft for {model_id}: {error}") from error
            logger.warning(
                f"{model_id} is served without the draft: {error} Serve it apart, with a draft that suits it."
            )


@functools.lru_cache(maxsize=4)
def _config(loader: ModelLoader, model_id: str) -> "PreTrainedConfig":
    return loader.load_config(model_id)[0]


def _empty_model(loader: ModelLoader, model_id: str) -> "PreTrainedModel | None":
    """Builds the model on `meta`, or returns None if the planner cannot."""
    source = _plannable(loader, model_id)
    return None if source is None else EmptyModel(source, None, None).model


def _plannable(loader: ModelLoader, model_id: str) -> str | None:
    """The name for the planner, if that would build the class that is served. It takes no GGUF or remote code."""
    repo, revision, gguf_file = parse_model_id(model_id)
    config = _config(loader, model_id)
    classes = {mapping[type(config)] for mapping in GENERATING if type(config) in mapping}
    built_in = {cls.__name__ for cls in classes if cls.__module__.startswith("transformers.")}
    if gguf_file is not None or built_in.isdisjoint(config.architectures or built_in):
        return None
    if revision in (None, "main"):
        return repo
    return os.path.dirname(cached_file(repo, CONFIG_NAME, revision=revision))


def _left_beside_draft(
    budgets: dict[Place, int], draft: "PreTrainedModel", draft_map: dict[str, Place]
) -> dict[Place, int]:
    """Takes the draft's weights from the budget of its main device."""
    host = main_among(draft_map.values())
    if host not in budgets:
        return budgets
    left = max(budgets[host] - draft.get_memory_footprint(), 0)
    return budgets | {host: left}


def _main_device(device_map: dict[str, Place] | str, budgets: dict[Place, int] | None) -> Place:
    """The main device of a map, or for a strategy such as "auto" the first accelerator that it may use."""
    if isinstance(device_map, dict):
        return main_among(device_map.values())
    return main_among(budgets or range(torch.accelerator.device_count()))
