"""What goes to the CPU beside a GPU, and what the plan says about it."""

import pytest

import transformers
from transformers import plan_placement

from .test_inputs import LLAMA, quantized_config
from .test_offloading import CARD, LLAMA_8B, QWEN3_30B
from .test_planner import LLAMA_1B, config_only, saved


def notes_of(plan):
    text = " ".join(plan.to_dict()["notes"])
    assert text in " ".join(str(plan).split())
    return text


def test_the_draft_of_an_offloaded_dense_model_is_on_the_gpu():
    plan = plan_placement(config_only(LLAMA_8B), config_only(LLAMA_1B), CARD | {0: "12GiB"})
    assert plan.assistant_device_map == {"": 0} and plan.device_map["model.layers.0"] == "cpu"
    assert min(plan.free().values()) >= 0 and not notes_of(plan)


@pytest.mark.parametrize(
    ("config", "gpu"),
    [(transformers.Qwen3MoeConfig(**QWEN3_30B), "24GiB"), (LLAMA, "15.3GiB"), (LLAMA, "2.5GiB")],
    ids=["only experts are offloaded", "only the table is", "the draft does not fit"],
)
def test_a_draft_on_the_cpu_is_explained(config, gpu):
    plan = plan_placement(saved(config), config_only(LLAMA_1B), CARD | {0: gpu}, use_cuda_graph=False)
    assert plan.assistant_device_map == {"": "cpu"} and 0 in plan.device_map.values()
    assert "The draft is on the CPU: it takes 2." in notes_of(plan)


def test_a_gpu_that_is_too_small_is_told_what_would_do():
    folder = config_only(LLAMA_8B)
    plan = plan_placement(folder, max_memory=CARD | {0: "1GiB"}, max_length=16384)
    assert plan.device_map == {"": "cpu"}
    enough = float(notes_of(plan).partition("one pass take ")[2].partition(" GiB on GPU 0, which has 1.0 GiB")[0])
    assert enough > 2  # the cache alone
    assert (
        0 in plan_placement(folder, max_memory=CARD | {0: f"{enough + 0.1}GiB"}, max_length=16384).device_map.values()
    )


def test_a_format_that_cannot_be_offloaded_is_named():
    folder = saved(quantized_config(LLAMA, {"quant_method": "fbgemm_fp8"}))
    plan = plan_placement(folder, max_memory=CARD | {0: "4GiB"}, max_length=16)
    assert plan.device_map == {"": "cpu"}
    assert "weights in the fbgemm_fp8 format cannot be offloaded" in notes_of(plan)


def test_a_small_first_gpu_does_not_keep_the_model_off_a_large_one():
    plan = plan_placement(config_only(LLAMA_8B), max_memory=CARD | {0: "10MiB", 1: "12GiB"})
    assert set(plan.device_map.values()) == {1, "cpu"}
    assert "GPU 0 is left empty" in notes_of(plan)
