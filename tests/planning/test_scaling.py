"""Plans, the check of a map and our part of "auto" take work that is linear in the number of tensors."""

import gc
import sys
from unittest import mock

import pytest

from transformers import LlamaConfig, MambaConfig, MixtralConfig, plan_placement
from transformers.integrations.accelerate import compute_module_sizes
from transformers.placement.automatic_maps import with_gpus_filled
from transformers.placement.parsed_map import DeviceMap
from transformers.planning import tracing
from transformers.planning.allocations import MAX_OPERATIONS, Meter
from transformers.planning.empty_model import EmptyModel
from transformers.planning.footprint import Footprint
from transformers.planning.packing import Packer
from transformers.planning.workload import Workload

from .test_planner import saved


SIZES = {"vocab_size": 64, "hidden_size": 512, "intermediate_size": 1024}
KINDS = {"dense": LlamaConfig, "experts": MixtralConfig}
DEPTHS = (20, 60, 100)


def calls_in(work):
    """Of Python's functions and of built-in ones."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    gc.collect()  # or the finalizers of earlier work would count
    previous = sys.getprofile()
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(previous)
    return count


def plan_that_fits(folder, model, size):
    return lambda: plan_placement(folder, max_memory={0: 0.7 * size, 1: 0.7 * size}, max_length=16)


def plan_that_offloads(folder, model, size):
    return lambda: plan_placement(folder, max_memory={0: size // 4, 1: size // 4, "cpu": size}, max_length=16)


def offloading_alone(folder, model, size):
    """Without building the model, which is most of a plan's work and would hide a small square."""
    footprint, workload = Footprint(folder), Workload(1, 16)
    footprint.needs(workload)
    return lambda: Packer(footprint, workload).with_offload({0: size // 4, 1: size // 4, "cpu": size})


def check_of_a_map(folder, model, size):
    return lambda: DeviceMap.parse(model, {"": 0, "model.layers.*.mlp": "cpu"})


def filling_of_gpus(folder, model, size):
    sizes, _ = compute_module_sizes(model, only_modules=False)
    return lambda: with_gpus_filled(model, {"": "cpu"}, {0: size // 4, 1: size // 4}, sizes)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "job", [plan_that_fits, plan_that_offloads, offloading_alone, check_of_a_map, filling_of_gpus]
)
def test_later_layers_cost_as_many_calls_as_earlier_ones(job, kind):
    works = []
    for depth in DEPTHS:
        folder = saved(KINDS[kind](num_hidden_layers=depth, **SIZES))
        model = EmptyModel(folder, None, None).model
        works.append(job(folder, model, model.get_memory_footprint()))
    works[0]()  # imports, and fills caches

    shallow, middle, deep = map(calls_in, works)

    assert deep - middle < 1.1 * (middle - shallow)


def test_a_loop_over_tokens_is_not_traced_again_for_each_chunk():
    config = MambaConfig(hidden_size=256, num_hidden_layers=2, vocab_size=64)
    footprint = Footprint(saved(config))
    operations = []
    with mock.patch.object(tracing, "Meter", lambda: operations.append(Meter()) or operations[-1]):
        for chunk in (None, 2048, 16):
            footprint.needs(Workload(batch_size=1, max_length=4096, prefill_chunk_size=chunk))
    whole, first_of_2048, last_of_2048, first_of_16, last_of_16 = (meter.operations for meter in operations)
    assert whole > MAX_OPERATIONS > first_of_16 > 0 == last_of_2048 == last_of_16
