"""A quantized model is planned at the size in which it will run, and may be offloaded like any other."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import transformers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, plan_placement

from ..placement_utils import tiny_model
from .test_inputs import (
    AWQ,
    FP8,
    LLAMA,
    LLAMA_LINEAR,
    LLAMA_TABLES,
    QWEN,
    QWEN_ATTENTION,
    QWEN_EXPERTS,
    QWEN_REST,
    packed_weights,
    quantized_config,
)
from .test_planner import GIB, LLAMA_70B, saved, total


CARD = {0: "24GiB", "cpu": "64GiB"}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NESTED = NF4 | {"bnb_4bit_use_double_quant": True}
INT8 = {"load_in_8bit": True}
NF4_BYTES, NESTED_BYTES = 1 / 2 + 4 / 64, 1 / 2 + 1 / 64 + 4 / 64 / 256
SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
LLAMA_70 = transformers.LlamaConfig(dtype="bfloat16", **LLAMA_70B)


def planned(source, memory=None, **options):
    """The bytes of the weights, and the plan's notes."""
    plan = plan_placement(source, max_memory=memory or {0: "2TB"}, max_length=16, **options)
    return total(plan, "weights"), " ".join(plan.to_dict()["notes"])


def bytes_in(model):
    return sum(tensor.nbytes for tensor in [*model.state_dict().values(), *model.model.rotary_emb.buffers()])


@pytest.mark.parametrize(
    ("config", "given"),
    [
        (quantized_config(LLAMA_70, AWQ), None),
        (quantized_config(LLAMA_70, {"quant_method": "gptq", "bits": 4, "group_size": 128}), None),
        (quantized_config(transformers.GptOssConfig(dtype="bfloat16"), {"quant_method": "mxfp4"}), None),
        (transformers.MixtralConfig(dtype="bfloat16"), NF4),
    ],
    ids=["awq", "gptq", "gpt-oss-120b", "mixtral"],
)
def test_a_4_bit_model_that_overflows_fills_the_gpu(config, given):
    plan = plan_placement(saved(config), max_memory=CARD, quantization_config=given and BitsAndBytesConfig(**given))
    assert set(plan.device_map.values()) == {0, "cpu"}
    assert 0 <= plan.free()[0] < 2 * GIB and plan.free()["cpu"] >= 0
    assert plan.to_dict()["offload_pinned"] is True


@pytest.mark.parametrize(
    ("settings", "experts", "attention"),
    [
        (NF4, NF4_BYTES, NF4_BYTES),
        (NESTED, NESTED_BYTES, NESTED_BYTES),
        (INT8, 1 + 4 * (2 * 768 + 2048) / (3 * 768 * 2048), 1 + 4 / 2560),
        (NF4 | {"llm_int8_skip_modules": ["lm_head", "experts"]}, 2, NF4_BYTES),
    ],
)
def test_bitsandbytes_quantizes_experts_and_is_not_needed_to_plan(settings, experts, attention):
    with mock.patch.dict(sys.modules, {"bitsandbytes": None}):
        size, _ = planned(saved(QWEN), quantization_config=BitsAndBytesConfig(**settings))
    assert size == pytest.approx(QWEN_EXPERTS * experts + QWEN_ATTENTION * attention + 2 * QWEN_REST, rel=0.002)


@pytest.mark.parametrize("settings", [NF4, NESTED, INT8, NF4 | {"llm_int8_skip_modules": ["model.layers.0.mlp"]}])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_bitsandbytes_sizes_are_those_of_the_loaded_model(kind, settings):
    folder, config = saved(tiny_model(kind, **SMALL)), BitsAndBytesConfig(**settings)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    assert planned(folder, quantization_config=config)[0] == pytest.approx(bytes_in(model), rel=0.02)
    assert planned(model)[0] == pytest.approx(bytes_in(model), rel=0.02)


@pytest.mark.parametrize(
    ("names", "experts", "note"),
    [
        (["model.layers.0.mlp.experts.0.up_proj.weight.absmax"], NF4_BYTES, ""),
        (
            ["model.layers.0.mlp.experts.0.up_proj.weight", "model.layers.0.mlp.shared_experts.up_proj.weight.absmax"],
            2,
            "are not quantized",
        ),
        (None, NF4_BYTES, "taken to be quantized"),
    ],
)
def test_the_index_tells_whether_saved_experts_are_quantized(names, experts, note):
    folder = saved(quantized_config(QWEN, NF4))
    if names is not None:
        index = {"weight_map": dict.fromkeys(names, "model-00001-of-00002.safetensors")}
        Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    size, notes = planned(folder)
    assert size == pytest.approx(QWEN_EXPERTS * experts + QWEN_ATTENTION * NF4_BYTES + 2 * QWEN_REST, rel=0.002)
    assert note in notes and bool(note) == bool(notes)


def test_a_checkpoint_with_plain_experts_is_known_by_its_header():
    config = BitsAndBytesConfig(**NF4, llm_int8_skip_modules=["lm_head", "experts"])
    model = AutoModelForCausalLM.from_pretrained(
        saved(tiny_model("mixtral", **SMALL)), quantization_config=config, device_map="cpu"
    )
    model.config.quantization_config.llm_int8_skip_modules = None  # as stock saves it
    for source in (saved(model), model):
        assert planned(source)[0] == pytest.approx(bytes_in(model), rel=0.02)


def test_where_the_scales_of_offloaded_4_bit_layers_count():
    folder, layer = saved(quantized_config(LLAMA, NF4)), LLAMA_LINEAR // 32

    def rows(place):
        device_map = {"": 0, "model.layers.0": place}
        plan = plan_placement(folder, max_memory=CARD | {"disk": "1TB"}, max_length=16, device_map=device_map)
        return {row["device"]: row for row in plan.to_dict()["devices"]}

    whole, in_ram, on_disk = rows(0), rows("cpu"), rows("disk")
    assert in_ram["cpu"]["weights"] == pytest.approx(layer * NF4_BYTES, rel=0.001)
    assert on_disk["disk"]["weights"] == pytest.approx(layer / 2, rel=0.001)
    assert on_disk["cpu"]["weights"] == pytest.approx(layer / 16, rel=0.001)
    # Room for the largest matrix as it is fetched, and for the scales in case of pinning
    room = 14336 * 4096 * NF4_BYTES + layer / 16
    assert in_ram[0]["working"] - whole[0]["working"] == pytest.approx(room, rel=0.02)


def test_a_4_bit_model_may_go_to_disk():
    memory = {0: "8GiB", "cpu": "8GiB", "disk": "1TB"}
    plan = plan_placement(saved(quantized_config(LLAMA_70, NF4)), max_memory=memory, max_length=16)
    assert set(plan.device_map.values()) == {0, "cpu", "disk"} and min(plan.free().values()) >= 0


@pytest.mark.parametrize(("is_saved", "bytes_per_weight"), [(False, 2), (True, NF4_BYTES)])
def test_offloaded_layers_stay_plain_only_when_quantizing_while_loading(is_saved, bytes_per_weight):
    settings = NF4 | {"llm_int8_enable_fp32_cpu_offload": True}
    plan = plan_placement(
        saved(quantized_config(LLAMA, settings) if is_saved else LLAMA),
        max_memory=CARD,
        max_length=16,
        quantization_config=None if is_saved else BitsAndBytesConfig(**settings),
        device_map={"": 0, "model.layers.0": "cpu"},
    )
    assert 64 * GIB - plan.free()["cpu"] == pytest.approx(LLAMA_LINEAR / 32 * bytes_per_weight, rel=0.001)


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A16", "FP8_DYNAMIC"])
def test_compressed_tensors_is_planned_as_it_is_after_a_pass(scheme):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    model = tiny_model("llama", **SMALL).to(torch.bfloat16)
    groups = {"all": preset_name_to_scheme(scheme, ["Linear"])}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, weight in model.named_parameters():
        if name.endswith("weight_scale"):
            weight.data.fill_(0.01)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder = saved(model)
    compressor.update_config(folder)

    loaded = AutoModelForCausalLM.from_pretrained(folder)
    loaded(torch.tensor([[1, 2]]))

    size, notes = planned(folder)
    assert size == pytest.approx(bytes_in(loaded), rel=0.005) and "unpacks its weights" in notes


@pytest.mark.parametrize(
    "settings",
    [FP8, packed_weights(8, kind="float", format="float-quantized", use_optimized_inference=True)],
    ids=["fp8", "compressed-tensors"],
)
@pytest.mark.parametrize(
    ("capability", "memory", "bytes_per_weight", "note"),
    [
        ((8, 6), {0: "20GiB"}, 2, "With compute capability 8.6"),
        ((8, 9), {0: "20GiB"}, 1, ""),
        ((8, 6), {0: "80GiB"}, 1, "taken to have compute capability 8.9"),
        ((8, 6), {7: "20GiB"}, 1, "taken to have compute capability 8.9"),
        ((9, 0), {"cpu": "20GiB"}, 2, "Without a GPU"),
    ],
)
def test_fp8_stays_packed_only_on_a_gpu_that_computes_in_it(settings, capability, memory, bytes_per_weight, note):
    cuda = mock.Mock(**{"device_count.return_value": 1, "get_device_capability.return_value": capability})
    cuda.get_device_properties.return_value.total_memory = 24 * GIB
    with (
        mock.patch("transformers.planning.quantization.torch", mock.Mock(cuda=cuda)),
        mock.patch("transformers.planning.memory.torch", mock.Mock(cuda=cuda)),
    ):
        size, notes = planned(saved(quantized_config(LLAMA, settings)), memory)
    assert size == pytest.approx(LLAMA_LINEAR * bytes_per_weight + 2 * LLAMA_TABLES, rel=0.005)
    assert note in notes and ("GPU" in notes or "capability" in notes) == bool(note)


def test_a_checkpoint_that_the_user_dequantizes_takes_its_full_size():
    given = transformers.FineGrainedFP8Config(dequantize=True)
    size, _ = planned(saved(quantized_config(LLAMA, FP8)), quantization_config=given)
    assert size == pytest.approx(2 * (LLAMA_LINEAR + LLAMA_TABLES), rel=0.001)


def test_a_missing_library_gets_one_line():
    folder = saved(quantized_config(tiny_model("llama").config, {"quant_method": "quanto", "weights": "int4"}))
    with mock.patch.dict(sys.modules, {"optimum.quanto": None}), pytest.raises(ImportError) as caught:
        planned(folder)
    assert str(caught.value).endswith("pip install optimum-quanto") and "\n" not in str(caught.value)


def test_there_is_room_to_unpack_a_few_experts_and_not_all():
    plan = plan_placement(saved(quantized_config(QWEN, NF4)), max_memory=CARD, max_length=16)
    one_expert, all_experts = 2 * QWEN_EXPERTS / 48 / 128, 2 * QWEN_EXPERTS / 48
    assert 8 * one_expert < total(plan, "working") < all_experts / 2
