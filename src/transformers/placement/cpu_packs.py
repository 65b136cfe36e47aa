"""
Second copies of a CPU's weights, in the layout that oneDNN multiplies fastest for a block of tokens.

An edit through `.data` leaves no sign. So before a call of `generate()` uses a copy, it multiplies the weight by a
fixed vector, and requires the result that the weight gave when it was packed, to the last bit.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .call_record import CallRecord


# The layout is chosen for so many tokens, and gains from two up to `MAX_TOKENS`.
TYPICAL_TOKENS = 4
MAX_TOKENS = 32


@dataclass
class _Pack:
    # None after an edit, until a later call finds the weight at rest
    values: Tensor | None
    probe_result: Tensor
    # The latest calls that have asked for it, and that have checked it
    asked_in: CallRecord | None = None
    checked_in: CallRecord | None = None


class Packs:
    """Those of one model."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._packs = {id(weight): _Pack(packed(weight), _probe_result(weight)) for weight in weights}

    @property
    def held_bytes(self) -> int:
        copies = [pack.values for pack in self._packs.values() if pack.values is not None]
        return sum(values.numel() * values.element_size() for values in copies)

    def best_for(self, weight: Tensor, tokens: int, call: CallRecord | None) -> Tensor:
        """The weight itself, or its copy if that is faster and known to be right."""
        pack = self._packs.get(id(weight))
        if pack is None or call is None or not 1 < tokens <= MAX_TOKENS:
            return weight
        if pack.asked_in is not call:  # a check would cost a short prompt more than it gains
            pack.asked_in = call
            return weight
        if pack.checked_in is not call:
            _check(pack, weight)
            pack.checked_in = call
        return weight if pack.values is None else pack.values


_packs: "weakref.WeakKeyDictionary[nn.Module, Packs]" = weakref.WeakKeyDictionary()


def pack(model: nn.Module, weights: list[Tensor]) -> None:
    _packs[model] = Packs(weights)


def packs_of(model: nn.Module) -> Packs | None:
    return _packs.get(model)


def drop_packs(model: nn.Module) -> None:
    _packs.pop(model, None)


def onednn_linear(states: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    """`weight` may be packed. It computes no gradients."""
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


def _check(pack: _Pack, weight: Tensor) -> None:
    """A model that is trained between calls is not packed again and again."""
    result = _probe_result(weight)
    if not torch.equal(result, pack.probe_result):
        pack.values = None
        pack.probe_result = result
    elif pack.values is None:
        pack.values = packed(weight)


def packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), TYPICAL_TOKENS)


def _probe_result(weight: Tensor) -> Tensor:
    return onednn_linear(_probe(weight.shape[1]), weight.detach())


@functools.cache
def _probe(width: int) -> Tensor:
    """No two of its values are alike and none is near 0, so that each column of a weight counts."""
    generator = torch.Generator("cpu").manual_seed(0)
    return 1 + torch.rand(1, width, generator=generator, dtype=torch.float32, device="cpu")
