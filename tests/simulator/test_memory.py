"""Plans against GPUs that can run out of memory at a tiny model's scale."""

import gc
from bisect import bisect_left
from contextlib import suppress
from unittest import mock

import pytest
import torch

import simulated_gpus
from simulated_gpus.runtime import unwatched
from transformers import plan_placement
from transformers.planning import planner

from ..matrices import costly_matrix
from ..placement_utils import assert_same_tokens, generate, on, tiny_inputs, tiny_model
from ..planning.test_planner import KINDS, need, saved


pytestmark = pytest.mark.skipif(not simulated_gpus.is_installed(), reason="needs simulated GPUs")


def test_memory_is_taken_and_given_back():
    with simulated_gpus.free_memory({1: 1000}):
        held = torch.ones(200, device="cuda:1")[:1]
        assert torch.cuda.mem_get_info(1)[0] == 200
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(51, device="cuda:1")
        del held
        assert torch.cuda.mem_get_info(1)[0] == 1000


def test_garbage_of_earlier_work_makes_no_room():
    cycle = [torch.ones(1000, device="cuda:1")]
    cycle.append(cycle)
    del cycle
    with simulated_gpus.free_memory({1: 0}):
        gc.collect()
        assert torch.cuda.mem_get_info(1)[0] == 0


def run_within(memory, model, folder, device_map, inputs, **options):
    with simulated_gpus.free_memory({gpu: size for gpu, size in memory.items() if gpu != "cpu"}):
        loaded = type(model).from_pretrained(folder, device_map=device_map, max_memory=memory)
        return generate(loaded, on(loaded.device, inputs), eos_token_id=None, **options).cpu()


@pytest.mark.parametrize("kind,offloads", costly_matrix(KINDS, [True, False]))
def test_no_device_passes_the_least_budget_that_gets_a_plan(kind, offloads):
    model = tiny_model(kind)
    folder, workload = saved(model), {"batch_size": 2, "max_length": 36, "num_beams": 2}
    inputs, whole = tiny_inputs(model, 2, length=32), need(folder, **workload)

    def memory_of(percent):
        return dict.fromkeys([0, 1], whole * percent // 100) | ({"cpu": 2**30} if offloads else {})

    def plan_of(percent):
        # To word the error is to plan many times.
        with suppress(ValueError), mock.patch.object(planner, "shortfall"), unwatched():
            return plan_placement(folder, max_memory=memory_of(percent), **workload)

    least = bisect_left(range(102), True, key=lambda percent: plan_of(percent) is not None)
    memory, plan = memory_of(least), plan_of(least)
    options = {"max_new_tokens": 4, "num_beams": 2}
    output = run_within(memory, model, folder, plan.device_map, inputs, **options)
    assert_same_tokens(output, generate(model, inputs, eos_token_id=None, **options))


def test_auto_runs_out_of_memory_where_the_plan_does_not():
    model = tiny_model("llama", num_hidden_layers=24)
    folder, inputs = saved(model), tiny_inputs(model, 4, length=60)
    whole = need(folder, batch_size=4, max_length=64)
    memory = {0: int(0.3 * whole), 1: int(1.05 * whole)}
    plan = plan_placement(folder, max_memory=memory, batch_size=4, max_length=64)

    with pytest.raises(torch.OutOfMemoryError):
        run_within(memory, model, folder, "auto", inputs, max_length=64)
    output = run_within(memory, model, folder, plan.device_map, inputs, max_length=64)

    assert_same_tokens(output, generate(model, inputs, max_length=64, eos_token_id=None))
