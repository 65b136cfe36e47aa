"""The weights of a model that a format may quantize, and the terms in which their packed size is told."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from ..placement.blocks import entry_for, routed_experts_in
from ..pytorch_utils import Conv1D


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


FLOAT32 = 4


class PackedSize(NamedTuple):
    """The bytes of all the tensors that stand for one weight."""

    total: int
    # Of those, the bytes that stay on the GPU when the weight is pinned
    vectors: int = 0
    # and those that stay in RAM when it is on disk
    never_on_disk: int = 0


class Matrix(NamedTuple):
    module: str
    rows: int  # outputs
    columns: int
    is_expert: bool
    itemsize: int  # of the model

    def packed(self, bits: float, group: int | None = None, bytes_per_group: float = 0) -> float:
        groups = ceil(self.columns / group) if group and group > 0 else 1
        return self.rows * (self.columns * bits / 8 + groups * bytes_per_group)

    def in_blocks(self, bits: float, block: Sequence[int] | None, bytes_per_block: int) -> float:
        blocks = ceil(self.rows / block[0]) * ceil(self.columns / block[1]) if block else 1
        return self.packed(bits) + blocks * bytes_per_block


def matrices_of(model: "PreTrainedModel") -> Iterator[tuple[str, int, Matrix]]:
    """The name of each weight that is not tied to another, how many matrices are stacked in it, and one of them."""
    experts = routed_experts_in(model)
    itemsize = model.config.dtype.itemsize
    for path, module in model.named_modules():
        is_expert = entry_for(path, experts) is not None
        for name, weight in module.named_parameters(path, recurse=False):
            if isinstance(module, (nn.Linear, Conv1D)) and weight.ndim == 2:
                count = 1
                is_transposed = isinstance(module, Conv1D)
            elif is_expert and weight.ndim == 3:
                count = len(weight)
                is_transposed = getattr(module, "is_transposed", False)
            else:
                continue
            rows, columns = weight.shape[-2:]
            if is_transposed:
                rows, columns = columns, rows
            if name not in model.all_tied_weights_keys:
                yield name, count, Matrix(path, rows, columns, is_expert, itemsize)
