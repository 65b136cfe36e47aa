"""What simulated GPUs only model, or cannot: cuBLAS's workspace, `fork()`, the allocator."""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch

from transformers.generation.decoding.graphs.capture import CapturedStep
from transformers.generation.decoding.graphs.obstacles import NotReplayable
from transformers.generation.decoding.graphs.rehearsal import rehearse
from transformers.placement.attention_kernels import fuses_grouped_queries
from transformers.placement.offload import pages

from ..placement_utils import reloaded, tiny_model


pytestmark = [pytest.mark.native, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")]
GPU = torch.device("cuda", 0)
MIB = 2**20


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(GPU)


def capture_of(step):
    step()
    return CapturedStep(step, [GPU])


def test_a_captured_step_writes_to_no_memory_of_the_one_before_it():
    """Few rows over a long inner dimension make cuBLAS split its sums, which is when it uses its workspace."""
    states, weight = torch.ones(8, 16384, device=GPU), torch.ones(16384, 64, device=GPU)
    first, second = (capture_of(lambda: states @ weight) for _ in range(2))
    del first
    reserved()
    canaries = [torch.zeros(16 * MIB, dtype=torch.uint8, device=GPU) for _ in range(16)]
    second.play()
    assert (second.outputs == 16384).all() and not any(canary.any() for canary in canaries)


def test_a_capture_gets_the_memory_that_torch_has_cached():
    limit = reserved() + 320 * MIB
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info(GPU)[1], GPU)
    try:
        captured = capture_of(lambda: torch.ones(256 * MIB, dtype=torch.uint8, device=GPU)[-1] + 1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, GPU)
    captured.play()
    assert captured.outputs.item() == 2


def test_a_spoilt_capture_leaks_nothing():
    before = reserved()
    with pytest.raises(RuntimeError):
        capture_of(lambda: torch.ones(256 * MIB, dtype=torch.uint8, device=GPU)[0].item())
    assert reserved() - before < 64 * MIB
    assert torch.rand(1, device=GPU).isfinite().all()


def test_a_rehearsal_knows_this_platforms_words_for_a_wait():
    with pytest.raises(NotReplayable, match="the host waits"):
        rehearse(lambda: torch.ones(1, device=GPU).item())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_forked_child_copies_no_pinned_pages():
    locked = pages.Pages(512 * MIB, GPU)
    locked.host.fill_(1)
    if not (child := os.fork()):
        try:
            lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
            kib = next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty"))
            os._exit(0 if kib * 1024 < 256 * MIB else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_partial_move_gives_the_driver_what_it_frees():
    on_cpu = tiny_model("llama", hidden_size=1024, intermediate_size=8192)
    reserved()
    model = reloaded(on_cpu, device_map=0)
    before = reserved()
    model.set_device_map({"": 0, "model.layers.*.mlp": "cpu"})
    moved = sum(weight.nbytes for name, weight in on_cpu.named_parameters() if ".mlp." in name)
    assert before - torch.cuda.memory_reserved(GPU) > 0.8 * moved


@pytest.mark.parametrize("has_flash", [False, True])
def test_the_planner_knows_whether_attention_holds_its_scores(has_flash):
    query, key = (torch.ones(1, heads, 1024, 128, dtype=torch.float16, device=GPU) for heads in (32, 8))
    torch.backends.cuda.enable_flash_sdp(has_flash)
    try:
        expected = fuses_grouped_queries(torch.float16, 128)
        before = torch.cuda.memory_allocated(GPU)
        torch.cuda.reset_peak_memory_stats(GPU)
        torch.nn.functional.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)
    finally:
        torch.backends.cuda.enable_flash_sdp(True)
    scores = 32 * 1024 * 1024 * query.element_size()
    assert (torch.cuda.max_memory_allocated(GPU) - before < scores) == expected
