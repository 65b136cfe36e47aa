"""Which models of a call with `use_cuda_graph=True` are replayed, and the draft settings that suit that."""

import sys
from typing import Any

from ..configuration_utils import GenerationConfig, GenerationMode
from ..decoding.graphs.graph_cache import graph_cache_of as shelf_of
from ..decoding.graphs.obstacles import cache_obstacle, obstacle, warn
from ..decoding.graphs.session import Replay
from ..originals import is_from_library, is_original
from ..stepping.limits import position_limits
from .settings import call_settings
from .validation import WITHOUT_BLOCK_STEPS


# One length, so that all rounds share a graph, and no threshold, which makes the host wait after each drafted token.
SUITED_SETTINGS = {"num_assistant_tokens": 3, "assistant_confidence_threshold": 0}
REPLAYED_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.ASSISTED_GENERATION)


def check_replay(model: Any, config: GenerationConfig, mode: GenerationMode, custom_generate: Any) -> None:
    """Warns of the loops that never ask for a replay."""
    if (value := getattr(config, "use_cuda_graph", None)) not in (None, True, False):  # an old pickle lacks it
        raise ValueError(f"`use_cuda_graph` must be True or False, but is {value!r}.")
    if not value:
        return
    if custom_generate is not None or (is_from_library(model._sample) and not is_original(model._sample)):
        warn(model, "the call has a decoding loop of its own")
    elif mode not in REPLAYED_MODES:
        warn(
            model,
            f"only greedy and sampled decoding are replayed, not {'beams' if config.num_beams > 1 else mode.value}",
        )


def replay_of_target(model: Any, cache: Any, config: GenerationConfig, max_length: int, synced: bool) -> Replay | None:
    reason = None
    if synced:
        reason = "its steps are synchronized with other ranks"
    elif config.output_attentions:
        reason = "`output_attentions` would show the unused places of a static cache"
    elif model.config.model_type in WITHOUT_BLOCK_STEPS:
        reason = "it has no static cache"
    return _replay(model, shelf_of(model, "target"), reason or cache_obstacle(cache), max_length)


def replay_of_draft(model: Any, owner: Any, max_length: int) -> Replay | None:
    """`owner` keeps the graphs: for early exit, `model` is a view of the target that lasts for one call."""
    return _replay(model, shelf_of(owner, "draft"), None, max_length)


def suit_to_replay(generator: Any, settings: GenerationConfig, config: GenerationConfig) -> None:
    """Replaces the defaults, and leaves what the user has set."""
    own = getattr(generator.assistant_model, "generation_config", None)
    for name, value in SUITED_SETTINGS.items():
        if call_settings(config).get(name) is None and getattr(own, name, None) is None:
            setattr(settings, name, value)
            setattr(generator.assistant_generation_config, name, value)
    generator.num_assistant_tokens = settings.num_assistant_tokens
    generator.generation_config.assistant_confidence_threshold = settings.assistant_confidence_threshold


def _replay(model: Any, shelf: Any, reason: str | None, max_length: int) -> Replay | None:
    if reason := obstacle(model) or reason:
        warn(model, reason)
        return None
    # Past that size Doge keeps its best keys, and breaks ties by the length of the cache.
    limits = [*position_limits(model.config), getattr(model.config, "keep_window_size", sys.maxsize)]
    return Replay(model, shelf, min(limits), max_length)
