"""The slots of a layer whose experts are rows of a few tensors. A row is copied as it is, in any format."""

import weakref
from collections.abc import Hashable
from typing import TypeAlias

import torch
from torch import Tensor

from ..offload.watching import note_change, stamp_of, unnoticed, values_of
from ..refusals import No
from .directory import ABSENT, Directory
from .row_copies import copy_rows, kernel_obstacle
from .tally import Tally


# By the name of a weight: a tensor whose first dimension runs over experts, or over slots
Rows: TypeAlias = dict[str, Tensor]
RAM_IS_NOT_LOCKED = No(
    "the experts are on disk, or in RAM that is not locked", 'Put them on "cpu", and leave the RAM to lock them'
)


class Slots:
    def __init__(self, weights: dict[str, Tensor], experts: int, size: int, gpu: torch.device, tally: Tally) -> None:
        self.gpu = gpu
        self._tally = tally
        self._expert_size = sum(weight.nbytes for weight in weights.values()) // experts
        self.count = min(size // self._expert_size, experts)
        self.experts = experts
        self._layout = _layout_of(weights)
        self._stamps: list[Hashable] | None = None
        is_locked = all(weight.device == gpu and weight.is_contiguous() for weight in weights.values())
        with torch.inference_mode(False):
            self.why_the_host_waits = kernel_obstacle(gpu) if is_locked else RAM_IS_NOT_LOCKED
            device = gpu if self.why_the_host_waits is None else torch.device("cpu")
            self.directory = Directory(experts, self.count, device)
            self.rows = self.blank_rows(weights, self.count)

    def suit(self, weights: dict[str, Tensor]) -> bool:
        """Whether they still can hold these, which a cast may have changed."""
        return _layout_of(weights) == self._layout

    def whereabouts(self, weights: dict[str, Tensor]) -> Hashable:
        """Equal at two times only if a graph of the first still reads these slots and these weights."""
        with unnoticed():
            return weakref.ref(self), *(weight.data_ptr() for weight in weights.values())

    def forget_if_changed(self, weights: dict[str, Tensor]) -> None:
        stamps = [stamp_of(weight) for weight in weights.values()]
        if stamps != self._stamps:
            self.directory.clear()
            self._stamps = stamps

    @property
    def is_trusted(self) -> bool:
        return self._stamps is not None

    def distrust(self) -> None:
        """After an error or an interrupt, the directory may name an expert that never arrived."""
        self._stamps = None
        note_change()

    def admit(self, weights: dict[str, Tensor], ids: Tensor) -> None:
        """Fetches those of a pass's experts that get a slot. Here and below, ids are on the directory's device."""
        moves = self.directory.admit(ids)
        self._tally.add(moves.needed_and_missed, self._expert_size)
        for name, source in self.sources(weights).items():
            copy_rows(source, moves.experts, self.rows[name], moves.slots)

    def gathered(self, weights: dict[str, Tensor], experts: Tensor) -> Rows:
        """New tensors with a row for each of `experts`, from its slot if it has one. ABSENT gives zeros."""
        slots = self.directory.slots_of(experts.clamp(min=0)).masked_fill(experts == ABSENT, ABSENT)
        missing = experts.masked_fill(slots != ABSENT, ABSENT)
        places = torch.arange(len(experts), device=experts.device)
        rows = self.blank_rows(weights, len(experts))
        for name, source in self.sources(weights).items():
            if self.count:
                copy_rows(self.rows[name], slots, rows[name], places)
            copy_rows(source, missing, rows[name], places)
        return rows

    def sources(self, weights: dict[str, Tensor]) -> Rows:
        return {name: values_of(weight).unflatten(0, (self.experts, -1)) for name, weight in weights.items()}

    def blank_rows(self, weights: dict[str, Tensor], count: int) -> Rows:
        """Zeros, since upstream multiplies a row by zero for a token that goes to no expert."""
        rows = {}
        for name, weight in weights.items():
            shape = (count, len(weight) // self.experts, *weight.shape[1:])
            rows[name] = torch.zeros(shape, dtype=weight.dtype, device=self.gpu)
        return rows


def _layout_of(weights: dict[str, Tensor]) -> list[Hashable]:
    return [(name, each.shape, each.dtype, each.device, each.is_contiguous()) for name, each in weights.items()]
