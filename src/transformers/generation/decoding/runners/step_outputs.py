"""Splits the attentions and hidden states of a pass over a drafted block into those of plain decoding's steps."""

from typing import TypeAlias

from torch import Tensor

from ....utils import ModelOutput
from ..types import Call
from .caches import Layer, layers_of


ByLayer: TypeAlias = tuple[Tensor | None, ...]


def recorded_states(call: Call) -> list[str]:
    """The names, in `generate()`'s output, of the decoder's states that the call asks for."""
    if not call.config.return_dict_in_generate:
        return []
    has_encoder = call.model.config.is_encoder_decoder
    names = []
    if call.config.output_attentions:
        names += ["decoder_attentions", "cross_attentions"] if has_encoder else ["attentions"]
    if call.config.output_hidden_states:
        names += ["decoder_hidden_states" if has_encoder else "hidden_states"]
    return names


class StepOutputs:
    """`recorded` has, under each name, one entry per kept token."""

    def __init__(self, names: list[str]) -> None:
        self.recorded: dict[str, tuple[ByLayer | None, ...]] = dict.fromkeys(names, ())

    def record(self, outputs: ModelOutput, drafted: int, kept: int) -> None:
        """The last `drafted` positions of `outputs` were a draft, and the pass added `kept` tokens."""
        for name in self.recorded:
            layers = getattr(outputs, name)
            for step in range(kept):
                later = drafted - step
                # The first step has all the positions before the draft: the prompt, in the first pass.
                positions = slice(-later - 1 if step else 0, -later or None)
                entry = _cut(name, layers, positions, later, outputs) if layers else layers
                self.recorded[name] += (entry,)


def position_dim(states: Tensor, outputs: ModelOutput) -> int:
    """Some models have several streams of hidden states, in a dimension before the batch or after the positions."""
    return 2 if states.ndim > 3 and len(states) != len(outputs.logits) else 1


def at_positions(states: Tensor, positions: slice, outputs: ModelOutput) -> Tensor:
    earlier_dims = (slice(None),) * position_dim(states, outputs)
    return states[(*earlier_dims, positions)]


def _cut(name: str, layers: ByLayer, positions: slice, later: int, outputs: ModelOutput) -> ByLayer:
    if name.endswith("hidden_states"):
        return tuple(None if states is None else at_positions(states, positions, outputs) for states in layers)
    by_query = tuple(None if weights is None else weights[..., positions, :] for weights in layers)
    if name == "cross_attentions":
        return by_query
    cache_layers = layers_of(outputs.cache)
    owners = cache_layers if len(cache_layers) == len(by_query) else [None] * len(by_query)
    return tuple(_visible_keys(weights, owner, later) for weights, owner in zip(by_query, owners))


def _visible_keys(weights: Tensor | None, cache_layer: Layer | None, later: int) -> Tensor | None:
    """Drops the keys of `later` tokens, and those that had left a sliding window. A static layer shows all slots."""
    if weights is None or hasattr(cache_layer, "max_cache_len"):
        return weights
    weights = weights[..., : weights.shape[-1] - later]
    window = getattr(cache_layer, "sliding_window", None)
    return weights if window is None else weights[..., -(window - 1 + weights.shape[-2]) :]
