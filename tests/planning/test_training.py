"""What a plan for training holds, says and refuses."""

import json
import re

import pytest
import torch
from peft import LoraConfig

from transformers import BitsAndBytesConfig, plan_placement

from ..placement_utils import tiny_model
from .test_cli import run
from .test_planner import GIB, LLAMA_1B, config_only, need, saved, total


NF4 = BitsAndBytesConfig(load_in_4bit=True)


@pytest.fixture(scope="module")
def folder():
    return config_only(LLAMA_1B | {"num_hidden_layers": 8})


def rows_of(plan):
    return {row["device"]: row for row in plan.to_dict()["devices"]}


def test_the_parts_add_up_and_are_shown(folder):
    plan = plan_placement(folder, max_memory={0: 80 * GIB}, max_length=512, training=" Full")
    row = rows_of(plan)[0]
    assert row["gradients"] == pytest.approx(row["weights"], rel=1e-4)
    assert row["optimizer"] == 2 * row["gradients"]
    assert row["cache"] == row["expert_cache"] == 0
    parts = ("weights", "gradients", "optimizer", "activations", "working", "free")
    assert sum(row[part] for part in parts) == row["budget"]

    lines = str(plan).splitlines()
    assert "for full training" in lines[0]
    assert all(part in lines[3] for part in parts)


def test_a_plan_for_generating_has_none_of_them(folder):
    plan = plan_placement(folder, max_memory={0: 80 * GIB})
    assert plan.to_dict()["training"] is None
    assert total(plan, "gradients") == total(plan, "optimizer") == total(plan, "activations") == 0


def test_the_default_lora_is_named(folder):
    options = {"max_memory": {0: 80 * GIB}, "max_length": 64}
    default = plan_placement(folder, training="LoRA", **options)
    given = plan_placement(folder, training=LoraConfig(r=16, target_modules="all-linear"), **options)
    assert rows_of(default) == rows_of(given)
    assert "LoraConfig(r=16, target_modules='all-linear')" in default.to_dict()["notes"][0]
    assert "LoraConfig" not in str(given)


def test_the_default_lora_spares_quantized_experts():
    plan = plan_placement(saved(tiny_model("mixtral")), max_length=8, training="lora", quantization_config=NF4)
    assert "['k_proj', 'o_proj', 'q_proj', 'v_proj']" in plan.to_dict()["notes"][0]


def test_what_is_trained_on_disk_is_in_ram(folder):
    budgets = {0: 80 * GIB, "cpu": 80 * GIB, "disk": 80 * GIB}
    in_ram, on_disk = (
        rows_of(plan_placement(folder, None, budgets, 1, 64, training="full", device_map={"": 0, "*.mlp": place}))
        for place in ("cpu", "disk")
    )
    assert on_disk["cpu"]["free"] == in_ram["cpu"]["free"]
    assert on_disk["cpu"]["gradients"] == on_disk["cpu"]["weights"] > 0


@pytest.mark.parametrize("training", ["full", pytest.param("lora", marks=pytest.mark.long)])
def test_a_chosen_map_never_overflows(training):
    folder = saved(tiny_model("mixtral"))
    whole = need(folder, max_length=16, training=training)
    for shares in ({0: 0.6, 1: 0.6}, {0: 0.5, "cpu": 0.8}, {0: 0.4, 1: 0.2, "cpu": 0.8, "disk": 1}, {"cpu": 1}):
        budgets = {device: int(share * whole) for device, share in shares.items()}
        plan = plan_placement(folder, None, budgets, max_length=16, training=training)
        assert min(plan.free().values()) >= 0
        assert plan.expert_cache is None and plan.prefill_chunk_size is None
        assert not plan.to_dict()["offload_pinned"] and not plan.to_dict()["use_cuda_graph"]
        assert "decoded token" not in str(plan)


def test_each_remedy_of_a_shortfall_fits():
    folder = saved(tiny_model("llama"))
    options = {"batch_size": 4, "max_length": 32, "training": "full"}
    options["max_memory"] = {0: int(0.7 * need(folder, **options))}
    with pytest.raises(ValueError, match="does not fit for training") as error:
        plan_placement(folder, **options)
    remedies = dict(re.findall(r"with (\w+)=(\w+)", str(error.value)))
    assert remedies.keys() == {"batch_size", "max_length", "gradient_checkpointing"}
    for name, value in remedies.items():
        assert plan_placement(folder, **options | {name: json.loads(value.lower())}).free()[0] >= 0


def test_a_lora_is_suggested_where_no_full_step_fits(folder):
    with pytest.raises(ValueError, match='With training="lora"'):
        plan_placement(folder, max_memory={0: 3 * GIB, "disk": 80 * GIB}, max_length=8, training="full")


def test_checkpointing_is_suggested_in_place_of_the_cpu(folder):
    plan = plan_placement(folder, None, {0: 8 * GIB, "cpu": 80 * GIB}, 4, 1024, training="lora")
    assert "With gradient_checkpointing=True, all of the model would stay on the GPUs." in plan.to_dict()["notes"]


@pytest.mark.parametrize(
    ("kind", "is_traced"), [("bart", True), ("llava", True), ("whisper", True), ("switch", False)]
)
def test_a_rough_estimate_says_so(kind, is_traced):
    model = tiny_model(kind)
    state = torch.get_rng_state()
    plan = plan_placement(model, max_memory={0: GIB}, max_length=16, training="full")
    assert total(plan, "activations") > 0
    assert any("rough estimate" in note for note in plan.to_dict()["notes"]) != is_traced
    assert not model.training and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"training": "qlora"}, '`training` must be "lora", "full" or'),
        ({"training": True}, '`training` must be "lora", "full" or'),
        ({"gradient_checkpointing": True}, "Also set `training`"),
        ({"training": "full", "gradient_checkpointing": "no"}, "must be True or False"),
        ({"training": "full", "quantization_config": NF4}, "quantized weights cannot be trained"),
        ({"training": "lora", "assistant": "draft"}, "`assistant` is only for a plan to generate"),
        ({"training": "lora", "num_beams": 2}, "`num_beams` is only for a plan to generate"),
        ({"training": "lora", "prefill_chunk_size": 16}, "`prefill_chunk_size` is only for a plan to generate"),
        ({"training": "lora", "use_cuda_graph": True}, "`use_cuda_graph` is only for a plan to generate"),
        ({"training": "lora", "offload_pinned": True}, "`offload_pinned` is only for a plan to generate"),
        ({"training": "lora", "expert_cache": "1GiB"}, "`expert_cache` is only for a plan to generate"),
    ],
)
def test_refusals(folder, options, message):
    with pytest.raises(ValueError, match=message):
        plan_placement(folder, max_memory={0: 80 * GIB}, **options)


def test_the_command(folder):
    options = ("--training", "LoRA", "--gradient-checkpointing")
    assert "for LoRA training with gradient checkpointing" in run(folder, *options, memory="0=8GiB").output
    figures = json.loads(run(folder, *options, "--json", memory="0=8GiB").stdout)
    assert figures["training"] == "lora" and figures["gradient_checkpointing"] is True
