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
from transformers.generation.decoding.graphs.obstacles import NotReplayable
from transformers.generation.decoding.graphs.rehearsal import rehearse
from transformers.generation.decoding.graphs.tape import Tape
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


def played(tape):
    tape.play()
    return tape.outputs.tolist()


@pytest.mark.parametrize("gpus", [[0], [0, 1]])
def test_a_tape_outlives_the_one_before_it(gpus):
    weights = [torch.ones(2, 2, device=gpu) for gpu in gpus]

    def step():
        states = weights[0]
        for weight in weights:
            states = states.to(weight.device) @ weight
        return states

    first, second = (Tape(step, [weight.device for weight in weights]) for _ in range(2))
    del first
    assert played(second) == step().tolist()


def test_a_model_is_replayed_after_another_has_gone():
    first, second = (shallow_model("llama", seed=seed).to(GPU) for seed in (0, 1))
    inputs, options = on(GPU, tiny_inputs(first)), {"max_new_tokens": 6, "eos_token_id": None}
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
        assert played(Tape(block, [GPU])) == [1] * SIZE


def test_dead_pools_do_not_add_up(cache):
    before = torch.cuda.memory_reserved(GPU)
    for _ in range(2):
        Tape(block, [GPU])
    assert torch.cuda.memory_reserved(GPU) - before == SIZE


def test_a_spoilt_capture_leaks_nothing(cache):
    before = torch.cuda.memory_reserved(GPU)
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        Tape(lambda: block()[0].item(), [GPU])
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved(GPU) == before


def recorded_beside(action, patience):
    """A tape whose capture gives `action` up to `patience` seconds in another thread. `action` must not raise."""
    ones, futures, has_begun = torch.ones(2, device=GPU), [], threading.Event()

    def step():
        futures.append(other.submit(lambda: (has_begun.set(), action())))
        has_begun.wait()
        wait(futures, timeout=patience)
        return ones + 1

    with ThreadPoolExecutor(1) as other:
        tape = Tape(step, [GPU])
    futures[0].result()
    return tape


@pytest.mark.parametrize("waiter", ["saving", "split_cache"])
def test_our_waits_let_a_capture_end_first(waiter):
    weight, split_cache = pages.mapped_copy(torch.ones(2, 2), GPU), mock.Mock(shares=[mock.Mock(device=GPU)])
    actions = {
        "saving": lambda: pinned.on_host(weight),
        "split_cache": lambda: SplitPagedCache.synchronize(split_cache),
    }
    assert played(recorded_beside(actions[waiter], patience=0.2)) == [2, 2]


@pytest.mark.parametrize("thread", ["own", "other"])
def test_pages_that_are_freed_during_a_capture_are_unlocked_after_it(thread):
    held, ones = [pages.Pages(SIZE, GPU)], torch.ones(2, device=GPU)
    address = held[0].host.data_ptr()
    tape = Tape(lambda: held.clear() or ones + 1, [GPU]) if thread == "own" else recorded_beside(held.clear, None)
    assert (played(tape), address in host_memory.locked) == ([2, 2], False)


def test_pages_that_are_freed_during_the_callers_own_capture_are_kept_until_later():
    held, graph = [pages.Pages(SIZE, GPU)], torch.cuda.CUDAGraph()
    host = held[0].host
    with torch.cuda.graph(graph):
        held.clear()
    assert host.data_ptr() in host_memory.locked
    pages.Pages(SIZE, GPU)
    assert host.data_ptr() not in host_memory.locked


def test_a_tape_that_dies_during_a_capture_frees_its_graphs_after_it():
    held, events = [Tape(block, [GPU])], []
    graph = held[0]._steps[0].__self__
    weakref.finalize(graph, events.append, "freed")
    del graph
    recorded_beside(lambda: (held.clear(), events.append("dropped")), None)
    assert events == ["dropped", "freed"]


@pytest.mark.parametrize("platform", ["CUDA", "HIP"])
def test_a_rehearsal_sees_a_wait(platform):
    with mock.patch.object(waits, "WAIT", f"called a synchronizing {platform} operation"):
        with pytest.raises(NotReplayable, match="the host waits"):
            rehearse(lambda: block().tolist())
