"""How long a model's text can get, and from where it rescales its positions."""

from typing import TYPE_CHECKING, Any


if TYPE_CHECKING:
    from ....configuration_utils import PreTrainedConfig

LIMIT_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def position_limits(config: "PreTrainedConfig") -> list[int]:
    config = config.get_text_config(decoder=True)
    limits = [getattr(config, name, None) for name in LIMIT_NAMES]
    return [limit for limit in limits if isinstance(limit, int) and limit > 0]


def replayable_positions(config: "PreTrainedConfig") -> list[int]:
    """Past `keep_window_size` a model keeps its best keys, and breaks ties by the length of its cache."""
    window = getattr(config, "keep_window_size", None)
    return position_limits(config) + ([] if window is None else [window])


def first_rescaling(config: "PreTrainedConfig") -> int | None:
    """The length from which the keys of earlier tokens depend on how long the text is, if there is one."""
    config = config.get_text_config(decoder=True)
    lengths = rope_switches(config)
    if has_dynamic_rope(config):
        lengths.append(config.max_position_embeddings - 1)
    return min(lengths, default=None)


def has_dynamic_rope(config: "PreTrainedConfig") -> bool:
    return any("dynamic" in str(rope.get("rope_type")) for rope in _ropes(config))


def rope_switches(config: "PreTrainedConfig") -> list[int]:
    """The lengths at which LongRoPE changes its factors."""
    switching = [rope for rope in _ropes(config) if rope.get("rope_type") == "longrope" or "long_mscale" in rope]
    lengths = [each.get("original_max_position_embeddings") for each in (*switching, vars(config))]
    return [length for length in lengths if length]


def _ropes(config: "PreTrainedConfig") -> list[dict[str, Any]]:
    """A config has one set of parameters for all layers, or one for each kind."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [each for each in (parameters, *parameters.values()) if isinstance(each, dict)]
