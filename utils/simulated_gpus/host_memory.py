"""Locked pages that a GPU maps: on the GPU by their device, in RAM by their memory, and traffic when read."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import faults
from .places import storage_of, tensors_in
from .traffic import record_read


INVALID_VALUE, OUT_OF_MEMORY, ALREADY_REGISTERED, NOT_REGISTERED = 1, 2, 712, 713
# A product reads its weight once for so many tokens.
TOKENS_PER_READ = 128
PICK_ROWS = {"embedding", "index_select", "index", "gather"}
ONLY_WRITE = {"copy_", "fill_", "zero_", "normal_", "uniform_"}

locked: dict[int, int] = {}  # sizes, by address
limits = SimpleNamespace(locked_bytes=float("inf"))
_gpu_view = SimpleNamespace(offset=0)  # from the host's address of locked memory to the GPU's


@contextmanager
def separate_addresses() -> Iterator[None]:
    """In here a GPU sees locked memory at another address than the host does, as under WSL2 and ROCm."""
    _gpu_view.offset = 2**56
    try:
        yield
    finally:
        _gpu_view.offset = 0


def _register(address: int, size: int, flags: int) -> int:
    faults.meet("lock")
    if size <= 0:
        return INVALID_VALUE
    if any(start < address + size and address < start + length for start, length in locked.items()):
        return ALREADY_REGISTERED
    if faults.active.unlockable_ram or sum(locked.values()) + size > limits.locked_bytes:
        return OUT_OF_MEMORY
    locked[address] = size
    return 0


def check_error(code: int) -> None:
    if code:
        raise RuntimeError(f"CUDA error {code}" + ": out of memory" * (code == OUT_OF_MEMORY))


runtime = SimpleNamespace(
    cudaHostRegister=_register, cudaHostUnregister=lambda address: 0 if locked.pop(address, 0) else NOT_REGISTERED
)


def _device_pointer(result: Any, host: ctypes.c_void_p, flags: int) -> int:
    """`result` is a `ctypes.byref`."""
    if host.value is None or not _is_locked(host.value, 1):
        return INVALID_VALUE
    result._obj.value = host.value + _gpu_view.offset
    return 0


driver = SimpleNamespace(cuMemHostGetDevicePointer_v2=_device_pointer, hipHostGetDevicePointer=_device_pointer)


def _is_locked(address: int, size: int) -> bool:
    return any(start <= address and address + size <= start + length for start, length in list(locked.items()))


def mapped(owner: Any, gpu: int) -> Tensor:
    """`torch.as_tensor` of an object with a `__cuda_array_interface__` over bytes. It keeps that object alive."""
    (size,), (gpu_address, _) = owner.__cuda_array_interface__["shape"], owner.__cuda_array_interface__["data"]
    address = gpu_address - _gpu_view.offset
    if _gpu_view.offset and _is_locked(gpu_address, size):  # a real GPU says so at the first kernel, and for good
        raise RuntimeError("CUDA error: an illegal memory access was encountered (the host's address)")
    if not _is_locked(address, size):
        raise RuntimeError("The specified pointer resides on host memory and is not registered with any CUDA device.")
    tensor = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    vars(storage_of(tensor)).update(_gpu=gpu, _owner=owner, _gpu_address=gpu_address)
    return tensor


def is_in_ram(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and hasattr(storage_of(tensor), "_owner")


def as_read(operation: Any, args: tuple) -> tuple:
    """The arguments of a kernel, as it reads them."""
    if not faults.active.wrong_pinned_reads:
        return args
    read = list(args)
    for position, (declared, value) in enumerate(zip(operation._schema.arguments, args)):
        is_viewed_or_written = declared.alias_info is not None
        if isinstance(value, Tensor) and is_in_ram(value) and not is_viewed_or_written:
            read[position] = torch.zeros_like(value)
    return tuple(read)


def count_reads(operation: Any, args: tuple, result: Any) -> None:
    name, results = operation.overloadpacket.__name__, tensors_in([result])
    for weight in filter(is_in_ram, tensors_in(args[name in ONLY_WRITE :])):
        is_view = not operation._schema.is_mutable and results and all(map(is_in_ram, results))
        if is_view or name.endswith("_like") or name.startswith("new_"):
            continue
        if name in PICK_ROWS:
            record_read(results[0].nbytes)
        elif name == "copy_rows":  # the kernel of the cache of experts
            record_read(weight[0].nbytes * sum(row >= 0 for row in args[1].tolist()))
        elif "grouped_mm" in name:
            offsets = [0, *args[2].tolist()]
            record_read(weight[0].nbytes * sum(start < end for start, end in zip(offsets, offsets[1:])))
        elif name in ("mm", "addmm", "linear"):
            record_read(weight.nbytes * -(-(results[0].numel() // results[0].shape[-1]) // TOKENS_PER_READ))
        else:
            record_read(weight.nbytes)


class CountsReads(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*as_read(func, args), **kwargs or {})
        count_reads(func, args, result)
        return result
