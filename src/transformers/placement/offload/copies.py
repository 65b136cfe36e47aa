"""
Copies of weights on the GPU, which autograd is not allowed to keep.

A product saves its weight for the backward pass, so a forward pass would end with all of the model on the GPU. Under
`saving_origins` it saves where the copy came from, and the backward pass copies again.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..call_record import count_copied_bytes
from ..formats.wrappers import stored_bytes


@dataclass(frozen=True)
class _Origin:
    source: Tensor
    source_version: int
    copy_version: int
    copy_again: Callable[[Tensor], Tensor]


class _Latest(threading.local):
    def __init__(self) -> None:
        self.copy: Callable[[], Tensor | None] = lambda: None


_latest = _Latest()
_origins: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Origin]" = weakref.WeakKeyDictionary()


def fetch(source: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A copy on `device`, whose gradient goes back to `source`."""
    # bitsandbytes' own `to` would take the scales of `source` along.
    send = Tensor.to if is_plain(source) else type(source).to
    return note_copy(send(source, device, dtype), source)


def count_copy(copy: Tensor) -> Tensor:
    """For a weight, or a part of one, that has just come to a GPU. Returns it."""
    count_copied_bytes(stored_bytes(copy))
    return copy


def note_copy(copy: Tensor, source: Tensor) -> Tensor:
    """For a `copy` that `source.to()` has made."""
    if _latest.copy() is not copy:  # the net sees the call in `fetch` too
        _latest.copy = weakref.ref(count_copy(copy))
    if _can_be_saved(copy, source):
        like = copy.new_empty(0)
        note_origin(copy, source, lambda source: source.to(like))
    return copy


def fetch_slices(source: Tensor, indices: Sequence[int], device: torch.device) -> Tensor:
    """`source[indices]` on `device`, in the memory layout of `source`, without gathering them in RAM first."""
    like = torch.empty(0, device=device)
    copy = _Slices.apply(source, indices, like) if source.requires_grad else _copy_slices(source, indices, like)
    note_origin(copy, source, lambda source: _copy_slices(source, indices, like))
    return copy


def dtype_in_products(weight: Tensor, device: torch.device) -> torch.dtype:
    """The dtype for a copy. If autocast had to cast it, autograd would keep that second copy."""
    if weight.dtype is not torch.float32 or not torch.is_grad_enabled():
        return weight.dtype
    empty = torch.empty(0, 0, dtype=weight.dtype, device=device)
    return torch.mm(empty, empty).dtype


def note_origin(copy: Tensor, source: Tensor, copy_again: Callable[[Tensor], Tensor]) -> None:
    if _can_be_saved(copy, source):
        _origins[copy.untyped_storage()] = _Origin(source.detach(), source._version, copy._version, copy_again)


def forget_origin(copy: Tensor) -> None:
    """For a copy that was written to."""
    _origins.pop(copy.untyped_storage(), None)


def saving_origins() -> AbstractContextManager:
    """In here autograd saves the origin of a copy in its place. Other tensors go to the hooks that were active."""
    if not torch.is_grad_enabled():
        return nullcontext()
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return nullcontext()
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if outer is not None and getattr(outer[0], "__module__", None) == __name__:
        return nullcontext()

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        origin = _origins.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if origin is not None and origin.copy_version == tensor._version:
            return _packed_origin(origin, tensor)
        if outer is None:
            return _packed_tensor(tensor)
        outer_pack, outer_unpack = outer
        packed = outer_pack(tensor)
        return lambda: outer_unpack(packed)

    return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are all in one storage."""
    is_subclass = type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not nn.Parameter.__torch_dispatch__
    is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not is_subclass and not is_transformed and tensor.layout is torch.strided


def _can_be_saved(copy: Tensor, source: Tensor) -> bool:
    is_transformed = torch._C._are_functorch_transforms_active()
    return torch.is_grad_enabled() and not is_transformed and is_plain(copy) and not source.is_inference()


def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()


def _packed_origin(origin: _Origin, view: Tensor) -> Callable[[], Tensor]:
    layout = view.shape, view.stride(), view.storage_offset()
    dtype = view.dtype

    def unpack() -> Tensor:
        _require_version(origin.source, origin.source_version)
        copy = origin.copy_again(origin.source)
        if copy.dtype != dtype:
            copy = copy.as_strided([copy.numel()], [1]).view(dtype)
        return copy.as_strided(*layout)

    return unpack


def _packed_tensor(tensor: Tensor) -> Callable[[], Tensor]:
    values = tensor.detach()  # an output that held itself would never be freed
    version = tensor._version

    def unpack() -> Tensor:
        _require_version(values, version)
        return values

    return unpack


def _require_version(tensor: Tensor, version: int) -> None:
    """Autograd leaves this check to the hooks."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: a tensor "
            f"of shape {list(tensor.shape)} is at version {tensor._version}; expected version {version} instead."
        )


def _copy_slices(source: Tensor, indices: Sequence[int], like: Tensor) -> Tensor:
    values = source.detach()
    strides = torch.empty_like(values[0], device="meta").stride()
    shape = (len(indices), *values.shape[1:])
    copy = like.new_empty_strided(shape, (values[0].numel(), *strides), dtype=values.dtype)
    for row, index in enumerate(indices):
        copy[row].copy_(values[index])
    return count_copy(copy)


class _Slices(torch.autograd.Function):
    """With autograd's own indexing, each slice would have a gradient as large as the whole weight."""

    @staticmethod
    def forward(source: Tensor, indices: Sequence[int], like: Tensor) -> Tensor:
        return _copy_slices(source, indices, like)

    @staticmethod
    def setup_context(context: Any, inputs: tuple, output: Tensor) -> None:
        source, context.indices, _ = inputs
        context.shape = source.shape

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        on_host = gradient.cpu()
        whole = on_host.new_zeros(context.shape)
        whole[context.indices] = on_host
        return whole, None, None
