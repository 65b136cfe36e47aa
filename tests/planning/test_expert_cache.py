"""A plan gives a mixture's spare GPU memory to the cache of experts."""

import json

import pytest
import torch

import simulated_gpus
import transformers
from transformers import BitsAndBytesConfig, plan_placement
from transformers.placement.expert_cache.attachment import caches_in
from transformers.placement.plan_files import read_device_maps

from ..cli.checkpoints import json_file
from ..expert_cache.utils import IDS, OPTIONS, counts_traffic, expert_size, mixture
from ..placement_utils import reloaded
from .test_offloading import CARD, LLAMA_8B, QWEN3_30B, offloaded_in
from .test_planner import GIB, config_only, saved


LAYER = 128 * 3 * 2048 * 768 * 2


def qwen(**options):
    return plan_placement(saved(transformers.Qwen3MoeConfig(**QWEN3_30B)), **{"max_memory": CARD} | options)


def test_it_takes_the_place_of_whole_layers():
    plan, layers = qwen(), qwen(expert_cache=0)
    figures = plan.to_dict()
    assert sum(entry.endswith(".experts") for entry in offloaded_in(plan)) == 48
    assert plan.free()[0] == 0 and figures["expert_cache"] >= (49 - len(offloaded_in(layers))) * LAYER
    assert figures["devices"][0]["expert_cache"] == plan.expert_cache == figures["expert_cache"]

    misses = (1 - plan.expert_cache / (48 * LAYER)) ** 2
    assert figures["offloaded_bytes_per_token"] == pytest.approx(misses * 48 * LAYER / 16, rel=1e-4)
    assert figures["offloaded_bytes_per_token"] < 0.7 * layers.to_dict()["offloaded_bytes_per_token"]
    assert f"hit rate of {1 - misses:.0%}" in str(plan) and "* expert cache" in str(plan) and "****" in str(plan)


@pytest.mark.parametrize(
    "options",
    [
        {"max_memory": {0: "24GiB", "cpu": "45GiB"}},
        {"max_memory": {0: "24GiB", "cpu": "30GiB", "disk": "99GiB"}},
        {"max_memory": {0: "80GiB", "cpu": "99GiB"}},
        {"max_memory": {"cpu": "99GiB"}},
    ],
    ids=["RAM too small for all", "with a disk", "all fits", "no GPU"],
)
def test_where_there_is_none(options):
    plan = qwen(**options)
    assert plan.to_dict()["expert_cache"] is None and "expert cache" not in str(plan)


def test_a_dense_model_has_none():
    assert (
        plan_placement(config_only(LLAMA_8B), max_memory=CARD | {0: "10GiB"}, expert_cache="1GiB").expert_cache is None
    )


def test_other_gpus_keep_whole_layers_and_a_draft_its_room():
    plan = qwen(
        max_memory={0: "16GiB", 1: "16GiB", "cpu": "99GiB"}, assistant=config_only(LLAMA_8B | {"num_hidden_layers": 2})
    )
    assert plan.expert_cache > 8 * GIB and min(plan.free().values()) >= 0 and plan.free()[1] < 2 * LAYER


def test_quantized_experts_are_cached_at_their_packed_size():
    plan = qwen(max_memory={0: "10GiB", "cpu": "32GiB"}, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    held = plan.expert_cache / (48 * LAYER * 4.5 / 16)
    assert plan.to_dict()["expert_cache_hit_rate"] == pytest.approx(1 - (1 - held) ** 2, abs=0.01)


def test_a_size_of_the_users():
    plan = qwen(expert_cache="8GiB")
    assert plan.expert_cache == 8 * GIB and 0 <= plan.free()[0] < LAYER
    for size, message in [("1GiB", "too small"), ("23GiB", "too little for the model")]:
        with pytest.raises(ValueError, match=message):
            qwen(expert_cache=size)


def test_plan_files_carry_it_and_older_ones_load():
    figures = json.loads(json.dumps(qwen().to_dict()))
    device_map, _ = read_device_maps(json_file(figures))
    assert qwen(device_map=device_map).to_dict()["devices"] == figures["devices"]
    del figures["expert_cache"]
    assert read_device_maps(json_file(figures))[0].choices.expert_cache is None
    with pytest.raises(ValueError, match="`expert_cache` in"):
        read_device_maps(json_file(figures | {"expert_cache": "lots"}))


@counts_traffic
@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_a_model_runs_within_its_plan(use_cuda_graph):
    plain = mixture(num_hidden_layers=16, intermediate_size=512, initializer_range=0.2)
    budget, expected = 190 * expert_size(plain), plain.generate(IDS, **OPTIONS).tolist()
    plan = plan_placement(plain, max_memory={0: budget, "cpu": "1GiB"}, max_length=24, use_cuda_graph=use_cuda_graph)
    with simulated_gpus.free_memory({0: budget}):
        model = reloaded(plain, device_map=plan)
        assert model.generate(IDS, **OPTIONS, use_cuda_graph=use_cuda_graph).tolist() == expected
        assert sum(cache.size for cache in caches_in(model).values()) > plan.expert_cache - expert_size(plain)

        again = plan_placement(model, max_length=24, use_cuda_graph=use_cuda_graph).to_dict()
        assert again["devices"][0]["budget"] > 0.85 * plan.expert_cache  # the slots count as free
        assert not caches_in(model.set_device_map(plan, expert_cache=0))
    assert torch.equal(model.generate(IDS, **OPTIONS), torch.tensor(expected))
