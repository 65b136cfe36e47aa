"""A graph owns the memory that it writes to, gives it back, and is not spoilt by our other threads."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
import torch

import simulated_gpus
from simulated_gpus import host_memory, waits
from transformers.generation.continuous_batching.split_cache import SplitPagedCache
from transformers.generation.decoding.graphs.capture import CapturedStep
from transformers.generation.decoding.graphs.obstacles import NotReplayable
from transformers.generation.decoding.graphs.rehearsal import rehearse
from transformers.placement.offload import pages, pinned

from ..placement_utils import assert_same_tokens, generate, on, shallow_model, tiny_inputs


pytestmark = [
    pytest.mark.skipif(not simulated_gpus.is_installed(), reason="tests/hardware has these for a real GPU"),
    pytest.mark.filterwarnings("ignore"),
]
GPU = torch.device("cuda", 0)
SIZE = 4096


def block():
    return torch.ones(SIZE, dtype=torch.uint8, device=GPU)


def played(captured):
    captured.play()
    return captured.outputs.tolist()


@pytest.mark.parametrize("gpus", [[0], [0, 1]])
def test_a_captured_step_outlives_the_one_before_it(gpus):
    weights = [torch.ones(2, 2, device=gpu) for gpu in gpus]

    def step():
        states = weights[0]
        for weight in weights:
            states = states.to(weight.device) @ weight
        return states

    devices = [weight.device for weight in weights]
    first = CapturedStep(step, devices)
    second = CapturedStep(step, devices)
    del first
    assert played(second) == step().tolist()


def test_a_model_is_replayed_after_another_has_gone():
    first = shallow_model("llama", seed=0).to(GPU)
    second = shallow_model("llama", seed=1).to(GPU)
    inputs = on(GPU, tiny_inputs(first))
    options = {"max_new_tokens": 6, "eos_token_id": None}
    expected = generate(second, inputs, **options)
    generate(first, inputs, use_cuda_graph=True, **options)
    generate(second, inputs, use_cuda_graph=True, **options)
    del first
    gc.collect()
    with mock.patch("transformers.generation.decoding.graphs.obstacles.logger") as logger:
        assert_same_tokens(generate(second, inputs, use_cuda_graph=True, **options), expected)
    assert not logger.mock_calls


@pytest.fixture
def cache():
    gc.collect()
    with simulated_gpus.caching_allocator():
        yield


def test_a_capture_gets_the_memory_that_torch_has_cached(cache):
    with simulated_gpus.free_memory({0: SIZE}):
        block()
        assert played(CapturedStep(block, [GPU])) == [1] * SIZE


def test_dead_pools_do_not_add_up(cache):
    before = torch.cuda.memory_reserved(GPU)
    for _ in range(2):
        CapturedStep(block, [GPU])
    assert torch.cuda.memory_reserved(GPU) - before == SIZE


def test_a_spoilt_capture_leaks_nothing(cache):
    before = torch.cuda.memory_reserved(GPU)
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        CapturedStep(lambda: block()[0].item(), [GPU])
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved(GPU) == before


def captured_beside(action, patience):
    """A step whose capture gives `action` up to `patience` seconds in another thread. `action` must not raise."""
    ones = torch.ones(2, device=GPU)
    futures = []
    has_begun = threading.Event()

    def announce_and_act():
        has_begun.set()
        action()

    def step():
        futures.append(other.submit(announce_and_act))
        has_begun.wait()
        wait(futures, timeout=patience)
        return ones + 1

    with ThreadPoolExecutor(1) as other:
        captured = CapturedStep(step, [GPU])
    futures[0].result()
    return captured


@pytest.mark.parametrize("waiter", ["saving", "split_cache"])
def test_our_waits_let_a_capture_end_first(waiter):
    weight = pages.mapped_copy(torch.ones(2, 2), GPU)
    split_cache = mock.Mock(shares=[mock.Mock(device=GPU)])
    actions = {
        "saving": lambda: pinned.on_host(weight),
        "split_cache": lambda: SplitPagedCache.synchronize(split_cache),
    }
    assert played(captured_beside(actions[waiter], patience=0.2)) == [2, 2]


@pytest.mark.parametrize("thread", ["own", "other"])
def test_pages_that_are_freed_during_a_capture_are_unlocked_after_it(thread):
    held = [pages.Pages(SIZE, GPU)]
    ones = torch.ones(2, device=GPU)
    address = held[0].host.data_ptr()

    def step_that_frees():
        held.clear()
        return ones + 1

    if thread == "own":
        captured = CapturedStep(step_that_frees, [GPU])
    else:
        captured = captured_beside(held.clear, patience=None)
    assert played(captured) == [2, 2]
    assert address not in host_memory.locked


def test_pages_that_are_freed_during_the_callers_own_capture_are_kept_until_later():
    held = [pages.Pages(SIZE, GPU)]
    graph = torch.cuda.CUDAGraph()
    host = held[0].host
    with torch.cuda.graph(graph):
        held.clear()
    assert host.data_ptr() in host_memory.locked
    pages.Pages(SIZE, GPU)
    assert host.data_ptr() not in host_memory.locked


def test_a_captured_step_that_dies_during_a_capture_frees_its_graphs_after_it():
    held = [CapturedStep(block, [GPU])]
    events = []
    graph = held[0]._launches[0].__self__
    weakref.finalize(graph, events.append, "freed")
    del graph

    def drop():
        held.clear()
        events.append("dropped")

    captured_beside(drop, patience=None)
    assert events == ["dropped", "freed"]


@pytest.mark.parametrize("platform", ["CUDA", "HIP"])
def test_a_rehearsal_sees_a_wait(platform):
    with mock.patch.object(waits, "WAIT", f"called a synchronizing {platform} operation"):
        with pytest.raises(NotReplayable, match="the host waits"):
            rehearse(lambda: block().tolist())
