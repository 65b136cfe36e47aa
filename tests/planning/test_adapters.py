"""Plans for the folder of a PEFT adapter."""

import gc
import json
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from peft import LoraConfig

import simulated_gpus
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, plan_placement
from transformers.planning.empty_model import Unloaded
from transformers.planning.footprint import Footprint

from ..placement_utils import scratch_folder, tiny_model
from .test_cli import run
from .test_offloading import needs_gpus
from .test_planner import GIB, need, saved, total


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ADAPTERS = {
    "list": ("llama", LoraConfig(target_modules=["q_proj", "v_proj"])),
    "regex": ("llama", LoraConfig(target_modules=r".*\.[12]\.mlp\.(up|down)_proj")),
    "all-linear": ("gpt2", LoraConfig(target_modules="all-linear", fan_in_fan_out=True)),
    "patterns": ("llama", LoraConfig(rank_pattern={"1.self_attn.q_proj": 32}, alpha_pattern={"v_proj": 2})),
    "modules_to_save": ("llama", LoraConfig(modules_to_save=["lm_head", "embed_tokens", "mlp"])),
    "target_parameters": ("mixtral", LoraConfig(target_modules=[], target_parameters=EXPERTS)),
    "embedding": ("llama", LoraConfig(target_modules=["embed_tokens", "lm_head"])),
    "tokens": ("llama", LoraConfig(trainable_token_indices=[3, 4])),
    "dora": ("llama", LoraConfig(use_dora=True)),
    "pissa": ("llama", LoraConfig(init_lora_weights="pissa")),
    "ia3": ("llama", peft.IA3Config()),
}


def tuned_model(kind, config):
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(saved(tiny_model(kind))), config)


def adapter_folder(kind="llama", **settings):
    settings = {"r": 16, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return saved(tuned_model(kind, LoraConfig(**settings)))


def with_settings(folder, **settings):
    file = Path(folder, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


def size_of(model):
    return sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_weights_are_those_of_the_tuned_model(name):
    tuned = tuned_model(*ADAPTERS[name])
    trained = sum(weight.nbytes for weight in tuned.parameters() if weight.requires_grad)
    only_config = saved(tuned.peft_config["default"])
    for source in (only_config, tuned):
        plan = plan_placement(source, max_memory={0: GIB}, max_length=8, training="lora")
        assert total(plan, "weights") == size_of(tuned)
        assert total(plan, "gradients") == trained
        assert "rough estimate" not in " ".join(plan.to_dict()["notes"])


@needs_gpus
@pytest.mark.parametrize(
    ("kind", "settings", "shares"),
    [
        ("llama", {"modules_to_save": ["lm_head"]}, {0: 0.7, 1: 0.7}),
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens"]}, {0: 0.85, "cpu": 1}),
        ("llama", {"r": 4}, {0: 0.75, "cpu": 0.2, "disk": 1}),
        ("mixtral", {"r": 2}, {0: 0.93, "cpu": 1}),
    ],
)
@pytest.mark.parametrize("pinned", [pytest.param(False, marks=pytest.mark.long), True])
def test_it_loads_and_generates_within_the_budgets(kind, settings, shares, pinned):
    folder = adapter_folder(kind, **settings)
    whole = need(folder, max_length=32)
    budgets = {device: int(share * whole) for device, share in shares.items()}
    options = {"offload_pinned": pinned, "use_cuda_graph": False, "prefill_chunk_size": 32}
    plan = plan_placement(folder, max_memory=budgets, max_length=32, **options)
    assert 0 in plan.device_map.values()
    assert len(set(plan.device_map.values())) > 1 and min(plan.free().values()) >= 0

    ids = torch.arange(3, 31)[None]
    expected = AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=4)
    gpus = [device for device in budgets if isinstance(device, int)]
    gc.collect()
    before = {gpu: torch.cuda.memory_allocated(gpu) for gpu in gpus}
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    model = AutoModelForCausalLM.from_pretrained(folder, device_map=plan, offload_folder=scratch_folder())
    assert model.generate(ids.to(0), max_new_tokens=4).tolist() == expected.tolist()
    if simulated_gpus.is_installed():  # a real allocator rounds such small tensors up
        assert all(torch.cuda.max_memory_allocated(gpu) - before[gpu] <= budgets[gpu] for gpu in gpus)


def test_an_adapter_lies_beside_its_layer_and_never_on_disk():
    device_map = {"": 0, "model.layers.1": "cpu", "model.layers.2": "disk"}
    plan = plan_placement(adapter_folder(), max_memory={0: GIB, "cpu": GIB, "disk": GIB}, device_map=device_map)
    weights = {row["device"]: row["weights"] for row in plan.to_dict()["devices"]}
    layer = size_of(tiny_model("llama").model.layers[0])
    assert weights["disk"] == layer
    assert weights["cpu"] == layer + plan.to_dict()["adapter_bytes"] // 2


def test_experts_with_a_lora_are_not_cached():
    options = {"max_memory": {0: GIB, "cpu": GIB}, "device_map": {"": 0, "*.experts": "cpu"}, "expert_cache": "1MiB"}
    assert plan_placement(adapter_folder("mixtral", target_modules=["q_proj"]), **options).expert_cache
    assert plan_placement(adapter_folder("mixtral"), **options).expert_cache is None


def test_as_the_draft():
    tuned = tuned_model("llama", LoraConfig())
    target = tiny_model("llama")
    plan = plan_placement(saved(target), Path(saved(tuned)), {0: GIB, 1: GIB}, max_length=8)
    assert [row["weights"] for row in plan.to_dict()["devices"]] == [size_of(target), size_of(tuned)]


@needs_gpus
def test_a_planned_load_counts_the_adapter():
    folder = adapter_folder(r=256, target_modules=["q_proj"])
    base = json.loads(Path(folder, "adapter_config.json").read_text())["base_model_name_or_path"]
    model = tiny_model("llama")
    alone, tuned = (Footprint(Unloaded(type(model), model.config, base, adapter)) for adapter in (None, folder))
    added = sum(tuned.empty.sizes.values()) - sum(alone.empty.sizes.values())
    assert added == size_of(AutoModelForCausalLM.from_pretrained(folder, device_map="planned")) - size_of(model)


def test_a_config_beside_a_model_without_weights():
    config = LoraConfig(target_modules="all-linear")
    footprint = Footprint(tiny_model("llama").to("meta"), adapter=config)
    assert config.target_modules == "all-linear"
    assert sum(footprint.empty.sizes.values()) == size_of(tuned_model("llama", config))


def test_a_loaded_adapter_that_cannot_be_built_without_weights():
    tuned = tuned_model("llama", peft.ShiraConfig(r=2))
    assert total(plan_placement(tuned, max_memory={0: GIB}), "weights") == size_of(tuned)
    with pytest.raises(ValueError, match="Plan the loaded model"):
        plan_placement(saved(tuned))


def test_a_folder_with_its_own_base_needs_no_other():
    folder = with_settings(adapter_folder(), base_model_name_or_path=None)
    tiny_model("llama").config.save_pretrained(folder)
    assert plan_placement(folder, max_memory={0: GIB}).to_dict()["adapter_bytes"] > 0


def test_the_command():
    assert "float32, an adapter of 68.0 KiB, batch size 1" in run(adapter_folder()).output


def test_a_missing_base(tmp_path):
    with pytest.raises(OSError, match="The base model of the adapter .* correct `base_model_name_or_path`"):
        plan_placement(with_settings(adapter_folder(), base_model_name_or_path=str(tmp_path / "gone")))
    with pytest.raises(ValueError, match="names no base model"):
        plan_placement(with_settings(adapter_folder(), base_model_name_or_path=None))


def test_without_peft():
    folder = adapter_folder()
    with mock.patch("transformers.planning.adapters.is_peft_available", return_value=False):
        with pytest.raises(ImportError, match="is an adapter. Planning it needs PEFT: pip install peft"):
            plan_placement(folder)


def test_adapters_that_cannot_load():
    with pytest.raises(ValueError, match="targets quantized experts"):
        plan_placement(adapter_folder("mixtral"), quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="Plan its base model"):
        plan_placement(saved(tuned_model("llama", prompt)))
    with pytest.raises(ValueError, match="is not the config of an adapter"):
        plan_placement(with_settings(adapter_folder(), peft_type="NEWER"))
