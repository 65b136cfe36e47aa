"""Where a tensor is. It stays a CPU tensor, and its storage carries the index of a GPU, so views follow for free."""

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .memory import Allocation


# A place is one of these two, or the index of a GPU.
CPU, META = -1, -2
_NO_TENSORS = frozenset([int, float, bool, str, slice, type(None), torch.dtype, torch.Size])


class _Machine:
    gpu_count = 0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.current_gpu = 0
        self.capture: Any = None
        self.has_waited = False  # in the current torch function
        self.streams: dict[int, Any] = {}
        self.earlier_streams: list[dict[int, Any]] = []


machine, thread = _Machine(), _Thread()


def storage_of(tensor: torch.Tensor) -> Any:
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return (tensor if type(tensor) is torch.Tensor else inner_tensors(tensor)[0]).untyped_storage()


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """A wrapper subclass, such as a quantized weight, has no memory of its own. It is where those inside it are."""
    if type(tensor) is torch.Tensor or not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    return [leaf for name in tensor.__tensor_flatten__()[0] for leaf in inner_tensors(getattr(tensor, name))]


def place_of(tensor: torch.Tensor) -> int:
    if tensor.is_meta:
        return META
    return getattr(storage_of(tensor), "_gpu", CPU) if tensor.layout is torch.strided else CPU


def address_of(storage: Any) -> int:
    """Where a GPU sees it, if the simulation has a say in that. Otherwise it is the real address."""
    allocated_at = storage._allocation.address if hasattr(storage, "_allocation") else None
    return allocated_at or getattr(storage, "_gpu_address", None) or torch._C.StorageBase.data_ptr(storage)


def shared_place(values: Iterable[Any]) -> int | None:
    """The place of the tensors in `values`, if they have just one."""
    places = set(map(place_of, tensors_in(values)))
    return places.pop() if len(places) == 1 else None


def name_of(place: int) -> str:
    return {CPU: "cpu", META: "meta"}.get(place, f"cuda:{place}")


def parse(device: Any) -> int:
    if not isinstance(device, int):
        device = torch.device(device)
        if device.type != "cuda":
            return META if device.type == "meta" else CPU
        device = thread.current_gpu if device.index is None else device.index
    if not 0 <= device < machine.gpu_count:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if type(value) in _NO_TENSORS:  # `isinstance` is slow to say so
            continue
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def mark(result: Any, place: int, inputs: Iterable[torch.Tensor] = ()) -> Any:
    """Puts the new tensors in `result` on `place`. A view of one of `inputs` stays where that input is."""
    if place >= 0:
        for tensor in (result,) if type(result) is torch.Tensor else _with_memory([result]):
            if not tensor.is_meta and tensor.layout is torch.strided:
                storage = storage_of(tensor)
                if not hasattr(storage, "_gpu") and not (inputs and _is_among(storage, inputs)):
                    storage._gpu, storage._allocation = place, Allocation(place, storage.nbytes())
    return result


def _is_among(storage: Any, tensors: Iterable[torch.Tensor]) -> bool:
    return any(tensor.layout is torch.strided and storage is storage_of(tensor) for tensor in _with_memory(tensors))


def _with_memory(values: Iterable[Any]) -> list[torch.Tensor]:
    return [inner for tensor in tensors_in(values) for inner in inner_tensors(tensor)]
