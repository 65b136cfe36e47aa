"""CUDA tensors over locked RAM, on simulated GPUs or on real ones."""

import ctypes
import gc
from types import SimpleNamespace

import pytest
import torch

import simulated_gpus
from transformers.placement.offload import pages


pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda", 0)


def test_it_is_on_the_gpu_and_takes_none_of_its_memory():
    gc.collect()
    values, before = torch.arange(4096.0).view(64, 64), torch.cuda.memory_allocated(0)
    weight = pages.mapped_copy(values, GPU)
    assert (weight.device, torch.cuda.memory_allocated(0) <= before) == (GPU, True)
    with pytest.raises(RuntimeError):
        weight + values
    copy = weight.clone()
    assert pages.host_view(copy) is None and torch.equal(copy.cpu(), values)


def test_both_sides_see_one_memory():
    weight = pages.mapped_copy(torch.zeros(2, 4), GPU)
    pages.host_view(weight[1]).fill_(2)
    weight[0].fill_(3)
    torch.cuda.synchronize()
    assert weight.sum(1).tolist() == pages.host_view(weight).sum(1).tolist() == [12, 8]


def test_the_pages_are_unlocked_with_the_last_view():
    view = pages.mapped_copy(torch.zeros(2, 4), GPU)[1]
    host, runtime = pages.host_view(view), torch.cuda.cudart()
    address = host.untyped_storage().data_ptr()
    assert view.tolist() == [0] * 4
    del view
    gc.collect()
    assert int(runtime.cudaHostRegister(address, 32, pages.PORTABLE_AND_MAPPED)) == 0  # an error if still locked
    assert int(runtime.cudaHostUnregister(address)) == 0


@pytest.mark.skipif(not simulated_gpus.is_installed(), reason="a real GPU would fault for good")
def test_a_gpu_may_see_it_at_another_address_than_the_host():
    def tensor_at(address):
        interface = {"shape": (8,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=GPU)

    host, seen_at = torch.arange(8, dtype=torch.uint8), ctypes.c_void_p()
    ask = torch.cuda._utils._get_gpu_runtime_library().cuMemHostGetDevicePointer_v2
    with simulated_gpus.separate_addresses():
        assert ask(ctypes.byref(seen_at), ctypes.c_void_p(host.data_ptr()), 0) != 0  # not locked yet
        torch.cuda.cudart().cudaHostRegister(host.data_ptr(), 8, pages.PORTABLE_AND_MAPPED)
        assert ask(ctypes.byref(seen_at), ctypes.c_void_p(host.data_ptr()), 0) == 0
        mapped = tensor_at(seen_at.value)
        assert (mapped.tolist(), mapped[2:].data_ptr()) == (host.tolist(), seen_at.value + 2)
        with pytest.raises(RuntimeError, match="illegal memory access"):
            tensor_at(host.data_ptr())
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())
