"""
The memory that a graph's kernels allocate.

As on CUDA, what Python frees during a capture is used again by later kernels. So a graph does not hold such a tensor:
each replay makes it anew, and drops it after its last use.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_map_only


class Block:
    """The memory of one kernel's result."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage = weakref.ref(storage)
        self.size = storage.nbytes()
        self.last_kernel = 0


class View:
    """A tensor in a block. It does not keep that alive."""

    def __init__(self, block: Block, tensor: Tensor) -> None:
        self.block = block
        self.dtype = tensor.dtype
        self.layout = _layout_of(tensor)

    def over(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.layout)


class Kernel(NamedTuple):
    operation: Any
    args: tuple
    kwargs: dict[str, Any]
    # None for a result that is a view of an argument
    results: list[Any]


class Blocks:
    """Those of one graph."""

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[UntypedStorage, Block] = weakref.WeakKeyDictionary()

    def has(self, tensor: Tensor) -> bool:
        return _is_plain(tensor) and tensor.untyped_storage() in self._by_storage

    def with_views(self, kernel: Kernel, number: int) -> Kernel:
        """The graph's kernel of that number, with a `View` in the place of each tensor that the graph has made."""
        for result in kernel.results:
            if result is not None and _is_plain(result) and not self.has(result):
                self._by_storage[result.untyped_storage()] = Block(result.untyped_storage())

        def view_of(tensor: Tensor) -> Any:
            if not self.has(tensor):
                return tensor
            block = self._by_storage[tensor.untyped_storage()]
            block.last_kernel = number
            block.size = tensor.untyped_storage().nbytes()  # an `out=` may have grown it
            return View(block, tensor)

        args, kwargs, results = tree_map_only(Tensor, view_of, (kernel.args, kernel.kwargs, kernel.results))
        return Kernel(kernel.operation, args, kwargs, results)


class Workspace:
    """The blocks of one replay. One that Python still holds is the real memory."""

    def __init__(self) -> None:
        self._temporary: dict[Block, UntypedStorage] = {}

    def tensors(self, values: Any) -> Any:
        """`values`, with a tensor in the place of each `View`."""
        return tree_map_only(View, self._tensor, values)

    def drop_after(self, number: int) -> None:
        self._temporary = {block: storage for block, storage in self._temporary.items() if block.last_kernel > number}

    def _tensor(self, view: View) -> Tensor:
        storage = view.block.storage()
        if storage is None:
            if view.block not in self._temporary:
                self._temporary[view.block] = UntypedStorage(view.block.size)
            storage = self._temporary[view.block]
        return view.over(storage)


def held_tensor(result: Any) -> Tensor | None:
    """A kernel's result, unless Python has freed it."""
    if not isinstance(result, View):
        return result
    storage = result.block.storage()
    return None if storage is None else result.over(storage)


def _layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_cpu
    return is_dense and not tensor.is_conj() and not tensor.is_neg()
