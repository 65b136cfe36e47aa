"""How long a model's text can get."""

from typing import TYPE_CHECKING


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
