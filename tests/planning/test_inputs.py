"""The planner takes what people have: loaded models, any head, and quantized checkpoints."""

from unittest import mock

import peft
import pytest
import torch

import simulated_gpus
import transformers
from transformers import plan_placement

from ..placement.test_offload import assert_same_logits
from ..placement_utils import DECODER, VISION, build, generate, on, placed, tiny_inputs, tiny_model
from .test_offloading import LLAMA_8B, QWEN3_30B, needs_gpus
from .test_planner import GIB, need, saved, total


def split_plan(source, folder):
    share = int(0.8 * need(folder, max_length=8))
    plan = plan_placement(source, None, {0: share, 1: share}, max_length=8)
    assert set(plan.device_map.values()) == {0, 1}
    return plan


@needs_gpus
def test_a_loaded_model_is_planned_and_moved():
    reference = tiny_model("llama", num_hidden_layers=8)
    model, folder = placed(reference, "offloaded"), saved(reference)
    plan = split_plan(model, folder)
    assert plan.device_map == split_plan(folder, folder).device_map
    assert_same_logits(model.set_device_map(plan), reference)
    assert model.hf_device_map == plan.device_map


def test_an_adapter_counts():
    model = tiny_model("llama")
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    planned = total(plan_placement(tuned, max_memory={0: GIB}), "weights")
    assert planned == sum(tensor.nbytes for tensor in [*tuned.parameters(), *tuned.buffers()])


@needs_gpus
@pytest.mark.parametrize(
    ("saved_as", "loaded_as"),
    [
        ("LlamaForSequenceClassification", "LlamaForSequenceClassification"),
        ("LlamaForCausalLM", "LlamaForTokenClassification"),
        ("LlamaForCausalLM", "LlamaModel"),
        ("LlamaModel", "LlamaForCausalLM"),
        ("BertForSequenceClassification", "BertForSequenceClassification"),
        ("BertForMaskedLM", "BertForSequenceClassification"),
        ("DebertaV2ForQuestionAnswering", "DebertaV2ForQuestionAnswering"),
        ("ViTForImageClassification", "ViTForImageClassification"),
    ],
)
def test_any_head(saved_as, loaded_as):
    is_vision = saved_as.startswith("ViT")
    sizes = (VISION | {"image_size": 8, "patch_size": 4} if is_vision else DECODER) | {"num_hidden_layers": 12}
    folder = saved(build(saved_as, **sizes))
    results = []
    for device_map in (split_plan(folder, folder), {"": 0, "*.0": 1}):
        torch.manual_seed(0)
        model = getattr(transformers, loaded_as).from_pretrained(folder, device_map=device_map)
        results.append(model(torch.ones(1, 3, 8, 8) if is_vision else torch.arange(3, 9)[None])[0])
    torch.testing.assert_close(*results)


@pytest.mark.skipif(not simulated_gpus.is_installed(), reason="needs memory that runs out at this scale")
def test_a_small_budget_that_holds_is_taken():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 256}
    reference = tiny_model("llama", num_hidden_layers=64, initializer_range=0.02, **sizes)
    folder, memory = saved(reference), {0: 3 * 10**6, 1: 10 * 10**6, 2: 8 * 10**6}
    plan = plan_placement(folder, None, memory, batch_size=4, max_length=256)
    inputs = {"input_ids": tiny_inputs(reference, 4, 254)["input_ids"] + 1}
    with simulated_gpus.free_memory(memory):
        model = type(reference).from_pretrained(folder, device_map=plan)
        output = generate(model, on(model.device, inputs), max_length=256)
    assert output.tolist() == generate(reference, inputs, max_length=256).tolist()


@needs_gpus
def test_memory_that_torch_has_cached_or_the_model_has_is_free():
    model = tiny_model("llama")

    def budget():
        return plan_placement(model).to_dict()["devices"][0]["budget"]

    with mock.patch("torch.cuda.mem_get_info", return_value=(GIB, 80 * GIB)):
        with mock.patch("torch.cuda.memory_reserved", lambda gpu: torch.cuda.memory_allocated(gpu) + 9 * GIB):
            assert budget() == 9 * GIB
            model.to(0)
            assert budget() - 9 * GIB == pytest.approx(0.9 * model.get_memory_footprint(), abs=1)


def packed_weights(bits, group=None, kind="int", **more):
    weights = {"num_bits": bits, "type": kind, "group_size": group, "strategy": "group" if group else "channel"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | {"symmetric": True}}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"], **more}


def quantized_config(config, settings):
    return type(config).from_dict(config.to_dict() | {"quantization_config": settings})


LLAMA_LINEAR, LLAMA_TABLES = 6_979_321_856, 2 * 128256 * 4096
LLAMA = transformers.LlamaConfig(dtype="float16", **LLAMA_8B)
GPT_OSS_20B = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32, dtype="bfloat16")
DEEPSEEK_V3 = transformers.DeepseekV3Config(dtype="bfloat16")
QWEN = transformers.Qwen3MoeConfig(**QWEN3_30B)
QWEN_EXPERTS, QWEN_ATTENTION, QWEN_REST = 28_991_029_248, 905_969_664, 635_123_712
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SPARED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


@pytest.mark.parametrize(
    ("config", "settings", "size"),
    [
        (LLAMA, AWQ, LLAMA_LINEAR * (0.5 + 2.5 / 128) + 2 * LLAMA_TABLES),
        (LLAMA, {"quant_method": "gptq", "bits": 8, "group_size": 32}, LLAMA_LINEAR * (1 + 3 / 32) + 2 * LLAMA_TABLES),
        (LLAMA, {"quant_method": "gptq", "bits": 4, "group_size": -1}, LLAMA_LINEAR / 2 + 2 * LLAMA_TABLES),
        (LLAMA, packed_weights(4, 128, format="pack-quantized"), LLAMA_LINEAR * (2 + 2 / 128) + 2 * LLAMA_TABLES),
        (LLAMA, packed_weights(8, kind="float", format="float-quantized"), 2 * (LLAMA_LINEAR + LLAMA_TABLES)),
        (QWEN, AWQ, (QWEN_EXPERTS + QWEN_ATTENTION) * (0.5 + 2.5 / 128) + 2 * QWEN_REST),
        (
            QWEN,
            packed_weights(4, 32, format="pack-quantized"),
            QWEN_ATTENTION * (2 + 2 / 32) + 2 * (QWEN_EXPERTS + QWEN_REST),
        ),
        (DEEPSEEK_V3, FP8, 671.03e9 + 2 * 129280 * 7168),
        (GPT_OSS_20B, {"quant_method": "mxfp4", "modules_to_not_convert": SPARED}, 19.11e9 * 17 / 32 + 2 * 1.804e9),
    ],
)
def test_quantized_checkpoints_are_sized_from_their_config(config, settings, size):
    folder = saved(quantized_config(config, settings))
    plan = plan_placement(folder, max_memory={0: "2TB"}, max_length=16)
    assert total(plan, "weights") == pytest.approx(size, rel=0.005) and plan.to_dict()["quantized"]
