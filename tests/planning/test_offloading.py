"""What leaves the GPU first, and what that costs."""

import json
from unittest import mock

import pytest
import torch

import simulated_gpus
import transformers
from transformers import BitsAndBytesConfig, plan_placement

from ..placement.test_offload import assert_same_logits
from ..placement_utils import DECODER, build, on, scratch_folder, tiny_inputs, tiny_model
from .test_planner import GIB, LLAMA_70B, config_only, need, saved


needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
LLAMA_8B = LLAMA_70B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
QWEN3_30B = {"num_hidden_layers": 48, "head_dim": 128, "num_experts": 128, "dtype": "bfloat16"}
CARD = {0: "24GiB", "cpu": "128GiB"}


def tiny_dbrx(d_model):
    experts = {"hidden_size": d_model, "ffn_hidden_size": 128, "moe_num_experts": 8, "moe_top_k": 2}
    attention = {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}
    sizes = {"vocab_size": DECODER["vocab_size"], "d_model": d_model, "n_layers": 2, "n_heads": 2}
    return build("DbrxForCausalLM", ffn_config=experts, attn_config=attention, **sizes)


def tiny_jetmoe(hidden_size):
    """The experts of its attention are stacked a level below the module that is called `experts`."""
    sizes = {"vocab_size": DECODER["vocab_size"], "hidden_size": hidden_size, "intermediate_size": 32}
    return build("JetMoeForCausalLM", num_hidden_layers=2, num_key_value_heads=2, kv_channels=32, **sizes)


def offloaded_in(plan):
    return [entry for entry, device in plan.device_map.items() if device in ("cpu", "disk")]


def test_an_8b_model_at_32k_tokens_fits_on_one_card():
    assert plan_placement(config_only(LLAMA_8B), max_memory=CARD, max_length=32768).device_map == {"": 0}


def test_the_table_and_then_experts_leave_and_nothing_else():
    plan = plan_placement(saved(transformers.Qwen3MoeConfig(**QWEN3_30B)), max_memory=CARD, expert_cache=0)
    table, *experts = offloaded_in(plan)
    assert table == "model.embed_tokens" and experts == [f"model.layers.{i}.mlp.experts" for i in range(len(experts))]
    layer = 128 * 3 * 2048 * 768 * 2
    assert 0 <= plan.free()[0] < layer
    assert (fetched := plan.to_dict()["offloaded_bytes_per_token"]) == len(experts) * layer // 16 + 2 * 2048
    assert plan.to_dict()["cut_blocks"] == []
    text = str(plan)
    assert f"{25e9 / fetched:.1f} tokens/s with offload_pinned" in text and "The plan pins them" in text
    assert f"model.layers.0-{len(experts) - 1}.mlp.experts" in text


def test_a_token_of_dbrx_fetches_its_routed_experts_and_a_prompt_has_room_for_all():
    model = tiny_dbrx(d_model=64)
    whole = plan_placement(model, max_memory=CARD, use_cuda_graph=False).to_dict()
    offloaded = plan_placement(model, max_memory=CARD, device_map={"": 0, "*.experts": "cpu"}).to_dict()
    layer = 8 * 3 * 128 * 64 * 4
    assert offloaded["offloaded_bytes_per_token"] == 2 * layer * 2 // 8
    assert offloaded["devices"][0]["working"] - whole["devices"][0]["working"] == layer


def test_a_dense_model_gives_up_its_table_and_then_blocks():
    plan = plan_placement(config_only(LLAMA_8B), max_memory=CARD | {0: "10GiB"})
    assert offloaded_in(plan)[:3] == ["model.embed_tokens", "model.layers.0", "model.layers.1"]
    assert plan.device_map["lm_head"] == 0


def test_a_4_bit_model_fills_the_gpu_first():
    plan = plan_placement(
        config_only(LLAMA_70B), max_memory=CARD, quantization_config=BitsAndBytesConfig(load_in_4bit=True)
    )
    assert 0 <= plan.free()[0] < GIB and "The plan pins them" in str(plan)


def tight_plan(model, share, **options):
    folder = saved(model)
    whole = need(folder, max_length=16, **options)
    return folder, plan_placement(folder, None, {0: int(share * whole), "cpu": GIB}, max_length=16, **options)


@needs_gpus
@pytest.mark.parametrize("unpacks", [False, True])
def test_the_map_of_a_4_bit_model_loads(unpacks):
    reference = tiny_model("llama", hidden_size=64, intermediate_size=128, num_hidden_layers=12)
    config = BitsAndBytesConfig(load_in_4bit=True, llm_int8_enable_fp32_cpu_offload=unpacks)
    folder, plan = tight_plan(reference, 0.85, quantization_config=config)
    assert {0, "cpu"} == set(plan.device_map.values()) and "model.layers.0" in offloaded_in(plan)
    model = type(reference).from_pretrained(folder, device_map=plan.device_map, quantization_config=config)
    logits = model(**tiny_inputs(model)).logits
    whole = type(reference).from_pretrained(folder, device_map=0, quantization_config=config)
    assert torch.allclose(logits, whole(**tiny_inputs(model)).logits, atol=1e-4) != unpacks


@needs_gpus
def test_a_map_with_experts_in_ram_loads_without_a_warning():
    reference = tiny_model("mixtral", num_local_experts=16)
    folder, plan = tight_plan(reference, 0.8)
    assert any(entry.endswith("experts") for entry in offloaded_in(plan))
    with mock.patch.object(transformers.logging.get_logger("transformers.placement.dispatch"), "warning") as warning:
        assert_same_logits(type(reference).from_pretrained(folder, device_map=plan), reference)
    assert not warning.called


@pytest.mark.skipif(not simulated_gpus.is_installed(), reason="only simulated GPUs count bytes")
@pytest.mark.parametrize("way", ["cpu", "disk", "pinned"])
@pytest.mark.parametrize(
    ("kind", "sizes", "entries"),
    [
        ("llama", {"hidden_size": 64}, ["model.embed_tokens", "model.layers.1"]),
        ("llama", {"hidden_size": 64, "tie_word_embeddings": True}, ["model.embed_tokens", "lm_head"]),
        ("mixtral", {"hidden_size": 64, "num_local_experts": 8}, ["*.experts"]),
        ("dbrx", {"d_model": 64}, ["*.experts"]),
        ("jetmoe", {"hidden_size": 64}, ["*.experts"]),
        ("bart", {"d_model": 128}, ["model.encoder.layers", "model.decoder.layers.1"]),
        ("nllb_moe", {"d_model": 64, "decoder_sparse_step": 1}, ["model.decoder.*.experts"]),
    ],
)
def test_bytes_per_token_are_those_that_cross(kind, sizes, entries, way):
    builders = {"dbrx": tiny_dbrx, "jetmoe": tiny_jetmoe}
    reference = builders[kind](**sizes) if kind in builders else tiny_model(kind, **sizes)
    folder = saved(reference)
    plan = plan_placement(
        folder, None, CARD, device_map={"": 0} | dict.fromkeys(entries, way.replace("pinned", "cpu"))
    )
    model = type(reference).from_pretrained(
        folder, device_map=plan, offload_folder=scratch_folder(), offload_pinned=way == "pinned"
    )

    def moved(tokens):
        with simulated_gpus.count_traffic() as traffic:
            model.generate(**on("cuda:0", tiny_inputs(model)), max_new_tokens=tokens, eos_token_id=None)
        return traffic.bytes

    figures = json.loads(json.dumps(plan.to_dict()))
    assert figures["offloaded_bytes_per_token"] == pytest.approx((moved(6) - moved(2)) / 4, rel=0.05)
    assert figures["disk_bytes_per_token"] == figures["offloaded_bytes_per_token"] * (way == "disk")
