"""The faults that simulated GPUs can be given."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import simulated_gpus
from simulated_gpus import faults
from transformers.placement.expert_cache.row_copies import copy_rows
from transformers.placement.offload import pages


pytestmark = pytest.mark.skipif(not simulated_gpus.is_installed(), reason="needs simulated GPUs")
GPU = torch.device("cuda", 0)


def test_a_corrupt_copy_has_a_direction_a_size_and_an_end():
    def arrives(source, destination, size=4):
        return torch.ones(size, device=source).to(destination).tolist() == [1] * size

    with faults.corrupt_copies((0, 1), from_bytes=16):
        assert not arrives(0, 1)
        assert arrives(1, 0) and arrives(0, 2) and arrives(0, "cpu") and arrives(0, 1, size=3)
    assert arrives(0, 1)


def test_a_gradient_crosses_the_other_way():
    values = torch.ones(2, device=0, requires_grad=True)
    with faults.corrupt_copies((1, 0)):
        total = values.to(1).sum()
        total.backward()
    assert (total.item(), values.grad.tolist()) == (2, [0, 0])


def test_ram_that_cannot_be_locked():
    with faults.unlockable_ram(), pytest.raises(RuntimeError, match="out of memory"):
        pages.mapped_copy(torch.ones(4), GPU)


def test_wrong_pinned_reads_leave_the_ram_as_it_is():
    weight = pages.mapped_copy(torch.ones(4), GPU)
    with faults.wrong_pinned_reads():
        assert weight[1:].sum().item() == 0
    assert weight.sum().item() == 4


def doubled_by_a_graph():
    values, graph = torch.ones(1, device=GPU), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = 2 * values
    graph.replay()
    return result.item()


def test_graphs_that_fail():
    with faults.wrong_replays():
        assert doubled_by_a_graph() == 3
    with faults.failing_captures(), pytest.raises(RuntimeError, match="during capture"):
        doubled_by_a_graph()
    assert doubled_by_a_graph() == 2


def test_a_wrong_expert_kernel():
    source, copied = torch.tensor([[5], [6]], device=GPU), torch.tensor([[0], [0]], device=GPU)
    with faults.wrong_expert_kernel():
        copy_rows(source, torch.tensor([1, -1], device=GPU), copied, torch.arange(2, device=GPU))
    assert copied.tolist() == [[5], [0]]


@pytest.mark.long
def test_a_spawned_process_has_the_gpus_and_the_faults():
    with faults.wrong_replays(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        assert child.submit(doubled_by_a_graph).result() == 3
