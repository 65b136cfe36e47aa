"""How CUDA graphs and the sync debug mode behave, on simulated GPUs or on real ones."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch

import simulated_gpus


pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore"),
]
WAITS = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: bool(x.sum() > 0),
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.ones(4).to(x.device),
    "from_data": lambda x: torch.tensor([1.0], device=x.device),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "list_index": lambda x: x[[0, 2]],
    "tensor_as_bound": lambda x: x[: x.sum().long()],
    "tensor_as_size": lambda x: torch.arange(x.sum().long(), device=x.device),
    "repeats": lambda x: x.repeat_interleave(x.long()),
}
NO_WAITS = {
    "gpu_index": lambda x: x[x.long()],
    "cpu_scalar": lambda x: x * torch.tensor(2.0),
    "fill": lambda x: torch.full((2,), 3, device=x.device),
    "one_hot": lambda x: torch.nn.functional.one_hot(x.long(), 3),
    "fixed_repeats": lambda x: x.repeat_interleave(2),
}


@pytest.fixture
def x():
    return torch.ones(4, device="cuda:0")


@contextmanager
def captured(mode="thread_local"):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(graph, capture_error_mode=mode):
        yield graph


@pytest.fixture
def recovers():
    """After a spoilt capture, the GPU's generator is usable again once another capture has ended."""
    yield
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        graph.capture_end()
    assert torch.rand(2, device="cuda:0").isfinite().all()


def test_a_capture_runs_nothing_and_a_replay_no_python(x):
    calls = []
    with captured() as graph:
        calls.append(torch.cuda.is_current_stream_capturing())
        y = x.add_(len(calls)) * 2
    assert x.tolist() == [1] * 4
    calls.append(torch.cuda.is_current_stream_capturing())
    graph.replay()
    graph.replay()
    assert (x.tolist(), y.tolist(), calls) == ([3] * 4, [6] * 4, [True, False])


def test_a_replay_uses_the_captured_memory_and_the_captured_numbers(x):
    weight, factor = x.clone(), torch.tensor(2.0)
    old = weight.detach()
    with captured() as graph:
        y = x * weight * factor
    weight.data = torch.zeros_like(x)
    factor.fill_(5)
    old.fill_(3)
    graph.replay()
    assert y.tolist() == [6] * 4


def test_each_replay_draws_anew(x):
    with captured() as graph:
        y = torch.rand_like(x)
    assert len({graph.replay() or tuple(y.tolist()) for _ in range(3)}) == 3


def test_the_default_stream_cannot_be_captured():
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()


def test_there_is_no_replay_without_a_capture():
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        torch.cuda.CUDAGraph().replay()


@pytest.mark.parametrize("name", [*WAITS, *NO_WAITS])
def test_debug_mode_shows_waits(x, name):
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            (WAITS | NO_WAITS)[name](x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert any("called a synchronizing" in str(each.message) for each in caught) == (name in WAITS)


@pytest.mark.parametrize("name", NO_WAITS)
def test_what_does_not_wait_is_captured(x, name):
    expected = NO_WAITS[name](x)
    with captured() as graph:
        y = NO_WAITS[name](x)
    graph.replay()
    assert torch.equal(y, expected)


def test_another_thread_may_wait_during_a_thread_local_capture(x):
    other, seen = x * 2, []
    with captured() as graph:
        y = x + 1
        thread = threading.Thread(target=lambda: seen.append(other.tolist()))
        thread.start()
        thread.join()
    graph.replay()
    assert seen == [y.tolist()]


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_spoils_a_capture(x, name, recovers):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            WAITS[name](x.add_(1))
        finally:
            graph.capture_end()
    assert x.tolist() == [1] * 4


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
def test_work_on_a_second_gpu_is_not_captured(x, recovers):
    """Hardware may also run it at once, and leave it out of the graph. Simulated GPUs always raise."""
    other = x.to("cuda:1")
    try:
        with captured() as graph:
            x.add_(1), other.add_(1)
    except RuntimeError:
        return
    before = other.tolist()
    graph.replay()
    assert other.tolist() == before and not simulated_gpus.is_installed()


def test_another_thread_may_not_wait_for_the_whole_gpu(x, recovers):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()), ThreadPoolExecutor(1) as other:
        graph.capture_begin(capture_error_mode="thread_local")
        x.add_(1)
        error = other.submit(torch.cuda.synchronize, 0).exception()
        with pytest.raises(RuntimeError, match="previous error during capture"):
            graph.capture_end()
    assert "when stream is capturing" in str(error)


@pytest.mark.skipif(not simulated_gpus.is_installed(), reason="a real GPU would write to freed memory")
@pytest.mark.parametrize("shares_stream", [False, True])
def test_graphs_of_one_stream_use_the_first_ones_workspace(x, shares_stream):
    first, second, stream = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(first, stream=stream):
        x[None] @ x[:, None]
    with torch.cuda.graph(second, stream=stream if shares_stream else torch.cuda.Stream()):
        y = x[None] @ x[:, None]
    del first
    with pytest.raises(RuntimeError, match="freed cuBLAS workspace") if shares_stream else nullcontext():
        second.replay()
        assert y.item() == 4


def test_a_graph_uses_freed_memory_again_and_keeps_the_most_that_it_needed():
    size = 32 * 2**20
    start = torch.ones(size // 4, device="cuda:0")
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(0)
    with captured() as graph:
        values = start
        for _ in range(10):
            values = values + 1
        last = values[-1:].clone()
        del values
    torch.cuda.empty_cache()
    assert 2 * size <= torch.cuda.memory_reserved(0) - before < 3 * size
    for first in (1, 5):
        start.fill_(first)
        graph.replay()
        assert last.item() == first + 10
