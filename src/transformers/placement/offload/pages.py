"""Locked pages of RAM, and CUDA tensors over them. A kernel then reads over the bus just what it touches."""

import ctypes
import mmap
import os
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..captures import between_captures, synchronize
from ..ram import usable_ram


PORTABLE_AND_MAPPED = 3
_by_gpu_address: "weakref.WeakValueDictionary[int, Pages]" = weakref.WeakValueDictionary()
# Locked memory must stay mapped, also when no tensor is over it any more.
_locked: set["_Region"] = set()
_unused: set["_Region"] = set()


class Pages:
    """`pin_memory()` would round the size up to a power of two. The CUDA tensor over these keeps them alive."""

    def __init__(self, size: int, gpu: torch.device) -> None:
        between_captures(_unlock_unused)
        require_ram(size)
        region = _Region(size, gpu)
        region.lock()
        weakref.finalize(self, _release, region).atexit = False
        self.host = region.host
        self.gpu_address = _gpu_address(self.host.data_ptr(), gpu)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.gpu_address, False),
            "version": 2,
        }
        _by_gpu_address[self.gpu_address] = self


def mapped_copy(tensor: Tensor, gpu: torch.device) -> Tensor:
    pages = Pages(tensor.nbytes, gpu)
    pages.host.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return _bytes_on(gpu, pages).view(tensor.dtype).view(tensor.shape)


def separate_view(tensor: Tensor) -> Tensor:
    """As `detach()`. In such pages it has a storage of its own, so what holds it is not counted as a view."""
    if (pages := _pages_of(tensor)) is None:
        return tensor.detach()
    values = _bytes_on(tensor.device, pages).view(tensor.dtype)
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _bytes_on(gpu: torch.device, pages: Pages) -> Tensor:
    with torch.cuda.device(gpu):
        mapped = torch.as_tensor(pages, device=gpu)
    if mapped.data_ptr() != pages.gpu_address:  # torch has made a copy
        raise RuntimeError(f"{gpu} cannot map pages of RAM")
    return mapped


def host_view(tensor: Tensor) -> Tensor | None:
    """The same memory as a CPU tensor, if `tensor` lies in such pages."""
    if (pages := _pages_of(tensor)) is None:
        return None
    return pages.host.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _pages_of(tensor: Tensor) -> Pages | None:
    is_plain = type(tensor) is Tensor or isinstance(tensor, torch.nn.Parameter)
    if not _by_gpu_address or not is_plain or not tensor.is_cuda:
        return None
    with torch._C.DisableTorchFunctionSubclass():  # this is no use of a watched weight
        return _by_gpu_address.get(tensor.untyped_storage().data_ptr())


def on_host(value: Any) -> Any:
    """A pinned tensor as a CPU tensor, once its GPU has done writing. Any other value stays as it is."""
    if not isinstance(value, Tensor) or (view := host_view(value)) is None:
        return value
    synchronize(value.device)
    return view


def require_ram(size: int) -> None:
    """Locked pages cannot be swapped, and the system would kill the process rather than refuse them."""
    if size > (room := usable_ram()):
        raise RuntimeError(f"{size / 2**20:,.1f} MiB more of RAM are needed, and {room / 2**20:,.1f} can be spared")


class _Region:
    """Private memory of this process. While it is locked, a forked child does not have it."""

    def __init__(self, size: int, gpu: torch.device) -> None:
        self._gpu = gpu
        self._memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self._advise("MADV_HUGEPAGE")
        self.host = torch.frombuffer(self._memory, dtype=torch.uint8)

    def lock(self) -> None:
        self._advise("MADV_DONTFORK")  # `fork()` would copy all locked pages at once
        with torch.cuda.device(self._gpu):
            code = torch.cuda.cudart().cudaHostRegister(self.host.data_ptr(), len(self.host), PORTABLE_AND_MAPPED)
            self._check(int(code))
        _locked.add(self)

    def unlock(self) -> None:
        with torch.cuda.device(self._gpu):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a wait for the GPU would spoil the caller's own capture")
            torch.cuda.synchronize(self._gpu)  # a kernel may still be reading
            self._check(int(torch.cuda.cudart().cudaHostUnregister(self.host.data_ptr())))
        self._advise("MADV_DOFORK")  # a CPU tensor over it may live on
        _locked.remove(self)

    def _advise(self, name: str) -> None:
        """Only Linux knows these, and a kernel without huge pages refuses them."""
        if hasattr(mmap, name):
            with suppress(OSError):
                self._memory.madvise(getattr(mmap, name))

    def _check(self, code: int) -> None:
        if code:
            # CUDA keeps a failed call's error, and torch raises it at the next kernel, once.
            with suppress(RuntimeError):
                torch.ones(1, device=self._gpu)
            torch.cuda.check_error(code)


def _gpu_address(host_address: int, gpu: torch.device) -> int:
    """Where `gpu` sees locked memory. Under WSL2 and ROCm that is not where the host does."""
    driver = torch.cuda._utils._get_gpu_runtime_library()
    ask = driver.hipHostGetDevicePointer if torch.version.hip else driver.cuMemHostGetDevicePointer_v2
    address = ctypes.c_void_p()
    with torch.cuda.device(gpu):
        code = ask(ctypes.byref(address), ctypes.c_void_p(host_address), 0)
    if code or address.value is None:
        raise RuntimeError(f"{gpu} cannot map pages of RAM: the driver gave error {code}")
    return address.value


def _release(region: _Region) -> None:
    if region in _locked:  # in a forked child it is not
        _unused.add(region)
        between_captures(_unlock_unused)


def _unlock_unused() -> None:
    """A region that cannot be unlocked now, as during someone else's capture, is kept until the next time."""
    for region in list(_unused):
        with suppress(RuntimeError):
            region.unlock()
            _unused.remove(region)


def _disown_in_child() -> None:
    """The child may map something else at these addresses, so it must never unmap them, not even as it exits."""
    for region in _locked:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(region))
    _locked.clear()
    _unused.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
