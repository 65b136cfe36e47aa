"""How torch's caching allocator keeps memory, and which kernel SDPA takes, on simulated GPUs or on real ones."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import simulated_gpus


pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore"),
]
BLOCK = 2**25  # a real allocator gives a block of this size a segment of the same size


@pytest.fixture
def reserved_blocks():
    """How many more blocks torch has reserved than at the start, once its cache is emptied."""

    def count(empties_cache=True):
        if empties_cache:
            torch.cuda.empty_cache()
        return round((torch.cuda.memory_reserved(0) - before) / BLOCK)

    gc.collect()
    with simulated_gpus.caching_allocator() if simulated_gpus.is_installed() else nullcontext():
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(0)
        yield count


def blocks(count):
    return torch.empty(count * BLOCK, dtype=torch.uint8, device="cuda:0")


def test_a_segment_is_returned_only_when_all_of_it_is_free(reserved_blocks):
    blocks(2)
    first, second = blocks(1), blocks(1)
    del first
    assert reserved_blocks() == 2
    del second
    assert (reserved_blocks(empties_cache=False), reserved_blocks()) == (2, 0)


def test_a_freed_address_is_given_again(reserved_blocks):
    freed = blocks(1).data_ptr()
    assert blocks(1).data_ptr() == freed


def test_a_capture_has_a_pool_that_lasts_until_its_graph_is_gone_and_the_cache_emptied(reserved_blocks):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        blocks(1)
        graph.capture_begin()
        blocks(1)
        graph.capture_end()
    assert (reserved_blocks(empties_cache=False), reserved_blocks()) == (2, 1)
    del graph
    assert (reserved_blocks(empties_cache=False), reserved_blocks()) == (1, 0)


def test_an_enabled_cudnn_kernel_loses_to_math_except_on_hopper_and_blackwell():
    query, key = (torch.ones(1, heads, 64, 64, dtype=torch.float16, device="cuda:0") for heads in (2, 1))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        choice = SDPBackend(torch._fused_sdp_choice(query, key, key, is_causal=True, enable_gqa=True))
    assert choice == SDPBackend.MATH or torch.cuda.get_device_capability(0)[0] in (9, 10)
