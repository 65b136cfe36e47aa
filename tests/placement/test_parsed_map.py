"""`DeviceMap.parse`: the one rule for spellings, ties and the main GPU, and what its errors suggest."""

import pytest
import torch

from transformers import plan_placement
from transformers.placement.blocks import cut_blocks
from transformers.placement.parsed_map import DeviceMap

from ..placement_utils import tiny_model


MEMORY = dict.fromkeys((0, 1, 2, 10), "1GiB") | {"cpu": "1GiB", "disk": "1GiB"}
VALID_DEVICES = "Write a GPU's index such as 0, torch's name such as 'cuda:0' or 'cpu', or 'disk'."


@pytest.fixture(scope="module")
def llama():
    return tiny_model("llama")


def error_of(call, *args, **kwargs):
    with pytest.raises(ValueError) as caught:
        call(*args, **kwargs)
    return str(caught.value)


def planned_rows(model, device_map):
    figures = plan_placement(model, max_memory=MEMORY, device_map=device_map).to_dict()
    return {row["device"]: row for row in figures["devices"]}


def test_entries_have_one_spelling_and_do_not_nest(llama):
    parsed = DeviceMap.parse(llama, {"": "cuda:1", "model.layers.*": torch.device("cpu"), "lm_head": " 1"})
    layers = {f"model.layers.{index}": "cpu" for index in range(4)}
    assert (
        parsed.entries
        == dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 1) | layers
    )
    assert parsed.written[""] == "cuda:1"


def test_two_spellings_of_a_gpu_cut_no_block(llama):
    assert cut_blocks(llama, {"": 0, "model.layers.1.mlp": "cuda:0"}) == {}


@pytest.mark.parametrize(
    ("device_map", "main"),
    [
        ({"model.embed_tokens": 1, "lm_head": 0, "": "cpu"}, 0),
        ({"model.embed_tokens": 10, "lm_head": 2, "": "cpu"}, 2),
        ({"": 0, "model": "cpu", "lm_head": 1}, 1),  # nothing is left for GPU 0
        ({"": "cpu", "lm_head": 1, "no_such_module": 0}, 1),
    ],
)
def test_the_planner_has_the_cache_of_offloaded_layers_on_the_main_gpu(llama, device_map, main):
    assert DeviceMap.parse(llama, device_map).main == main
    assert [device for device, row in planned_rows(llama, device_map).items() if row["cache"]] == [main]


def test_the_planner_has_a_weight_that_is_tied_across_ram_and_disk_in_ram():
    model = tiny_model("llama", tie_word_embeddings=True)
    rows = planned_rows(model, {"": 0, "model.embed_tokens": "cpu", "lm_head": "disk"})
    assert (rows["cpu"]["weights"], rows["disk"]["weights"]) == (model.lm_head.weight.nbytes, 0)


def test_a_tied_weight_without_an_entry_is_not_apart():
    model = tiny_model("llama", tie_word_embeddings=True)
    plan = plan_placement(model, max_memory=MEMORY, device_map={"model": 1, "model.norm": 0})
    assert plan.to_dict()["tied_apart"] == []


@pytest.mark.parametrize(
    ("device", "meant"),
    [
        ("disc", "disk"),
        ("gpu", "cuda"),
        ("GPU 1", "cuda:1"),
        ("cdua:2", "cuda:2"),
        ("cuda1", "cuda:1"),
        ("cpu0", "cpu"),
    ],
)
def test_a_near_device_is_suggested(llama, device, meant):
    assert error_of(DeviceMap.parse, llama, {"": device}).endswith(f"Did you mean {meant!r}?")
    assert error_of(plan_placement, llama, max_memory={device: "1GiB"}).endswith(f"Did you mean {meant!r}?")


@pytest.mark.parametrize("device", [None, True, -1, 1.5, (0,), "", "auto", "24GiB", "layer3"])
def test_any_other_device_gets_the_valid_ones(llama, device):
    assert error_of(DeviceMap.parse, llama, {"": device}).endswith(VALID_DEVICES)
    assert error_of(plan_placement, llama, max_memory={device: "1GiB"}).endswith(VALID_DEVICES)


@pytest.mark.parametrize(
    ("entry", "hint"),
    [
        ("model.layer.2", "did you mean 'model.layers.2'?"),
        ("model.layers.2.MLP", "did you mean 'model.layers.2.mlp'?"),
        ("layers.2", "did you mean 'model.layers.2'?"),
        ("base_model.model.model.norm", "did you mean 'model.norm'?"),
        ("*.self_atn", "did you mean '*.self_attn'?"),
        ("transformer", "its top level has 'model', 'lm_head'."),
        ("model.layers.30", "'model.layers' has '0' to '3'."),
        ("model.layers.0.mlp.router", "'model.layers.0.mlp' has 'gate_proj', 'up_proj', 'down_proj', 'act_fn'."),
        ("lm_head.weight.data", "'lm_head.weight' has no parts."),
    ],
)
def test_an_unknown_entry_gets_a_near_name_or_the_valid_ones(llama, entry, hint):
    assert error_of(DeviceMap.parse, llama, {entry: 0}).endswith(f"{entry!r} is not in the model: {hint}")


@pytest.mark.parametrize("key", [0, None, ("model", "norm")])
def test_a_key_that_is_no_name(llama, key):
    assert f"has the key {key!r}, which is not a name" in error_of(DeviceMap.parse, llama, {"": 0, key: 1})


def test_a_max_memory_without_devices(llama):
    assert "a size for each device" in error_of(plan_placement, llama, max_memory=2**30)
