"""The lengths that a block of several tokens must not cross, because plain decoding meets them one token at a time."""

import sys
from typing import TYPE_CHECKING

from ..capabilities.positions import has_dynamic_rope, position_limits, rope_switches
from .caches import layers_of
from .inputs import Inputs


if TYPE_CHECKING:
    from ....configuration_utils import PreTrainedConfig


class Limits:
    """Past one of them a model fails, or scales all the positions of a pass anew. They are counted in ids."""

    def __init__(self, config: "PreTrainedConfig", inputs: Inputs) -> None:
        config = config.get_text_config(decoder=True)
        offsets = _offsets(inputs)

        layers = layers_of(inputs.kwargs["cache"])
        cache_sizes = [layer.max_cache_len for layer in layers if hasattr(layer, "max_cache_len")]
        self._ends = {end - offset for end in position_limits(config) + cache_sizes for offset in offsets}
        # RoPE has positions past its limit, and a table has none.
        self._table_ends = set() if getattr(config, "rope_parameters", None) else self._ends

        # A model may fill a new cache at the first length past its switch.
        switches = [length for switch in rope_switches(config) for length in (switch, switch + 1)]
        self._switches = {switch - offset for switch in switches for offset in offsets}

        # Dynamic RoPE has a scale for each length from here on, and forgets an earlier text's scale only before it.
        self._last_unscaled = sys.maxsize
        if has_dynamic_rope(config):
            self._last_unscaled = config.max_position_embeddings - 1 - max(offsets)

    def room(self, length: int) -> int:
        """How many more tokens a pass may take that ends at `length` without them."""
        ahead = [limit for limit in self._ends | self._switches if limit >= length]
        return min([max(self._last_unscaled, length), *ahead]) - length

    def has_positions_for(self, length: int) -> bool:
        return all(length <= end for end in self._table_ends)

    def rescale_between(self, start: int, end: int) -> bool:
        return self._last_unscaled < end or any(start <= switch < end for switch in self._switches)


def _offsets(inputs: Inputs) -> set[int]:
    """From a count of ids to one of columns, and to one of positions. These differ after padding, or by choice."""
    offsets = {inputs.offset}
    positions = inputs.kwargs.get(inputs.positions_name)
    if positions is not None and positions.numel():
        offsets.add(int(positions[..., -1].max()) + 1 - inputs.settled)
    return offsets
