"""Counts the bytes that code would allocate, by running it on `meta` tensors."""

from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..placement.attention_kernels import fuses_grouped_queries, is_fused


# A recurrent layer without a kernel loops over the tokens. Its trace is given up after a second or two.
MAX_OPERATIONS = 30_000


class NotTraceable(Exception):
    pass


@dataclass
class Allocation:
    part: str
    size: int
    is_freed: bool = False


class _Lease:
    """Lives on a storage, and so as long as it does."""

    def __init__(self, meter: "Meter", size: int) -> None:
        self.meter = meter
        self.events = meter.events
        self.allocation = Allocation(meter.part, size)
        self.events.append((self.allocation, size))

    def __del__(self) -> None:
        self.allocation.is_freed = True
        self.events.append((self.allocation, -self.allocation.size))


class _Leased(Protocol):
    """A storage that a `Meter` has counted."""

    _lease: _Lease


class Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.part = ""
        self.operations = 0
        self.events: list[tuple[Allocation, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.operations += 1
        if self.operations > MAX_OPERATIONS:
            raise NotTraceable("it takes too many operations")
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta and args[0].dtype is torch.bool:
            return False  # as to "is no token padded?"
        result = func(*args, **kwargs or {})
        inputs = [each.untyped_storage() for each in tree_leaves(args) if isinstance(each, Tensor)]
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, Tensor)):
            if not any(storage is other for other in inputs):
                cast(_Leased, storage)._lease = _Lease(self, storage.nbytes())
        return result

    def figures(self) -> dict[str, tuple[int, int]]:
        """By part: the bytes that are still alive, as a cache is, and the peak of all others while it ran."""
        kept: dict[str, int] = {}
        peaks: dict[str, int] = {}
        alive = 0
        for allocation, change in self.events:
            is_freed = allocation.is_freed
            if is_freed:
                alive += change
            if change >= 0:
                kept.setdefault(allocation.part, 0)
                if not is_freed:
                    kept[allocation.part] += change
                peaks[allocation.part] = max(peaks.get(allocation.part, 0), alive)
        return {part: (kept[part], peak) for part, peak in peaks.items()}


class Kernels(TorchFunctionMode):
    """Allocates as a GPU's kernels would, where `meta` takes another path."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self.on_gpu = on_gpu

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name == "scaled_dot_product_attention":
            return self._attention(*args, **kwargs)
        if "grouped_mm" in name:
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        if name == "histc":
            return args[0].new_empty(kwargs["bins"])
        return func(*args, **kwargs)

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **options: Any
    ) -> Tensor:
        rows, heads, length, head_dim = query.shape
        repeated = rows * heads * key.shape[2] * (head_dim + value.shape[-1])
        size = (
            attn_mask.numel() * query.element_size() if attn_mask is not None and attn_mask.dtype is torch.bool else 0
        )
        if self.on_gpu:
            lacks_kernel = key.shape[1] < heads and not fuses_grouped_queries(query.dtype, head_dim)
            if (lacks_kernel and (rows == 1 or length == 1)) or not is_fused(
                query.dtype, head_dim, attn_mask is not None
            ):
                # In float32: the scores, their softmax and a flag for each; a mask; the inputs.
                copies = (
                    query.numel()
                    + repeated
                    + (query.numel() + key.numel() + value.numel()) * (query.element_size() < 4)
                )
                size += (9 * rows * heads + 4) * length * key.shape[2] + 4 * copies
            elif lacks_kernel:
                size += repeated * query.element_size()
        scratch = query.new_empty(size, dtype=torch.uint8)
        output = query.new_empty(rows, length, heads, value.shape[-1]).transpose(1, 2)
        del scratch
        return output
