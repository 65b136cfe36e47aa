"""Each quantized format gives the results of one GPU under each placement, and stays as small as it is there."""

import contextlib
import copy
import functools
import gc
from pathlib import Path
from unittest import mock

import accelerate
import peft
import pytest
import torch

import simulated_gpus
from sweep import tiny_configs
from sweep.entries import entries
from transformers import BitsAndBytesConfig, set_seed
from transformers.integrations import finegrained_fp8
from transformers.placement.offload.disk import is_on_disk
from transformers.placement.offload.pinned import is_pinned

from ..generation.test_replay import warnings_of_replay
from ..matrices import costly_matrix
from ..placement_utils import tiny_model
from . import formats
from .formats import LOADERS


pytestmark = [
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
    pytest.mark.filterwarnings("ignore"),
]
IS_SIMULATED = simulated_gpus.is_installed()
IDS = torch.tensor([[5, 9, 33, 7, 12]])
PLACEMENTS = {
    "split": {"device_map": {"": 0, "model.layers.1": 1, "lm_head": 1}},
    "RAM": {"device_map": {"": 0, "model.layers": "cpu"}},
    "disk": {"device_map": {"": 0, "model.layers": "disk"}},
    "pinned": {"device_map": {"": 0, "model.layers": "cpu"}, "offload_pinned": True},
}
OFFLOADED = ["RAM", "disk", "pinned"]
# By format and use, what upstream or the format's library lacks on one GPU too.
NOT_ON_ONE_GPU = {
    ("quanto", "Saved"): "refused",
    ("GGUF", "Saved"): "refused",
    ("HQQ", "Saved"): "by HQQ",
    ("quanto", "Copied"): "no",
}
DRAFT_STEPS_ASIDE = {"bitsandbytes 8-bit"}
REPLAY_STEPS_ASIDE = {"bitsandbytes 8-bit", "AWQ"}
# Their torch code reads a packed word once for each value in it.
READS_OF_PINNED_WEIGHTS = {"HQQ": 2, "GPTQ": 9, "AWQ": 8}


def able(use):
    return [name for name in LOADERS if (name, use) not in NOT_ON_ONE_GPU]


@pytest.fixture(autouse=True)
def fp8_twin():
    twin = mock.patch.object(finegrained_fp8, "fp8_linear", formats.fp8_linear_twin)
    with twin if IS_SIMULATED else contextlib.nullcontext():
        yield


def loaded(name, placement=None):
    return LOADERS[name](**copy.deepcopy(PLACEMENTS.get(placement, {"device_map": {"": 0}})))


def logits(model):
    with torch.no_grad():
        return model(IDS.to(model.device)).logits.float().cpu()


def assert_same_logits(model, expected):
    torch.testing.assert_close(logits(model), expected, rtol=1e-3, atol=1e-3)


def gpu_bytes():
    gc.collect()
    return sum(torch.cuda.memory_allocated(gpu) for gpu in (0, 1))


def used_on_one_gpu(name):
    """Its logits, and the bytes of its blocks after a call."""
    model = loaded(name)
    expected, whole = logits(model), gpu_bytes()
    model.model.layers = None
    return expected, whole - gpu_bytes()


@pytest.mark.parametrize("name", [name for name in LOADERS if name != "GGUF"])
def test_one_gpu_is_near_the_plain_model(name):
    """So that the comparisons below rest on a model that is right."""
    actual, expected = logits(loaded(name)), logits(formats.plain_model())
    assert 0 < (actual - expected).norm() / expected.norm() < 0.6


@pytest.mark.parametrize("name,placement", costly_matrix(LOADERS, PLACEMENTS))
def test_loaded(name, placement):
    expected, size = used_on_one_gpu(name)
    before = gpu_bytes()
    model = loaded(name, placement)
    assert_same_logits(model, expected)
    assert model.hf_device_map == PLACEMENTS[placement]["device_map"]
    if IS_SIMULATED and placement in OFFLOADED:
        outside = sum(weight.nbytes for name, weight in model.named_parameters() if ".layers." not in name)
        assert gpu_bytes() - before - outside < size * (0.25 if placement == "pinned" else 0.02)
        with simulated_gpus.count_traffic() as traffic:
            logits(model)
        reads = READS_OF_PINNED_WEIGHTS.get(name, 1) if placement == "pinned" else 1
        assert 0.7 < traffic.bytes / size < 1.1 * reads


@pytest.mark.parametrize("name", LOADERS)
def test_moved_after_use(name):
    before = gpu_bytes()
    model = loaded(name)
    expected = logits(model)
    moves = [lambda: model.to(1), lambda: model.cuda(0)]
    for placement in ["disk", "split", "pinned", "RAM", "pinned", "disk"]:
        moves.append(lambda placement=placement: model.set_device_map(**PLACEMENTS[placement]))
    for move in [*moves, lambda: model.to(1), lambda: model.cpu().to(0)]:
        assert_same_logits(move(), expected)
    model.to("cpu")
    assert not IS_SIMULATED or gpu_bytes() == before


AFTER_THE_CPU = {
    "moved": lambda model: model.to(1),
    "offloaded": lambda model: model.set_device_map(**PLACEMENTS["RAM"]),
    "saved": lambda model: formats.load(formats.saved(model), device_map=0),
    "dequantized": lambda model: model.dequantize(),
}


@pytest.mark.parametrize("step", AFTER_THE_CPU)
@pytest.mark.parametrize("name", ["bitsandbytes NF4", "bitsandbytes FP4, nested"])
def test_after_use_on_the_cpu(name, step):
    """With AVX-512, that repacks the weights, and rounds their scales."""
    model = loaded(name)
    expected = logits(model)
    logits(model.cpu())
    assert (logits(AFTER_THE_CPU[step](model)) - expected).norm() / expected.norm() < 0.03


def with_lora(model, **settings):
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj", "down_proj"], **settings))
    set_seed(0)
    for name, weight in adapted.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            weight.data.copy_(torch.randn(weight.shape) / 20)
    return adapted.eval()


def relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("name", ["bitsandbytes NF4", "bitsandbytes FP4, nested"])
def test_merged_after_use_on_the_cpu(name, use_dora):
    expected = logits(with_lora(loaded(name), use_dora=use_dora).merge_and_unload())
    logits(model := loaded(name).cpu())
    logits(adapted := with_lora(model, use_dora=use_dora))
    merged = adapted.merge_and_unload()
    assert relative_error(logits(merged), expected) < 0.2  # rounded scales tip some values over
    attention = merged.model.layers[0].self_attn
    assert attention.v_proj.support_avx512bf16_for_cpu == attention.q_proj.support_avx512bf16_for_cpu


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_hqq_merged(placement):
    def places(model):
        return {
            name: (weight.device, is_on_disk(weight), is_pinned(weight)) for name, weight in model.named_parameters()
        }

    expected = logits(with_lora(loaded("HQQ")).merge_and_unload())
    before = places(model := loaded("HQQ", placement))
    merged = with_lora(model).merge_and_unload()
    assert_same_logits(merged, expected)
    assert places(merged) == before
    assert_same_logits(merged.to(1), expected)

    (adapted := with_lora(loaded("HQQ", placement))).merge_adapter()
    assert_same_logits(adapted, expected)


def test_hqq_keeps_its_biases_in_a_merge():
    model = loaded("HQQ")
    vars(model).pop("hf_device_map", None)  # as HQQ leaves it
    bias = model.model.layers[0].self_attn.v_proj.bias
    torch.testing.assert_close(with_lora(model).merge_and_unload().model.layers[0].self_attn.v_proj.bias, bias)


@pytest.mark.parametrize("name,placement", costly_matrix(able("Saved"), PLACEMENTS))
def test_saved_and_loaded(name, placement):
    folder = formats.saved(loaded(name, placement))
    load = formats.by_fp8 if name == "FP8" else formats.load
    expected = logits(load(formats.saved(loaded(name)), device_map=0))
    assert_same_logits(loaded(name), expected)
    assert_same_logits(load(folder, device_map=0), expected)
    assert_same_logits(load(folder, **PLACEMENTS[placement]), expected)


BITSANDBYTES = [name for name in LOADERS if name.startswith("bitsandbytes")]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name,placement", costly_matrix(BITSANDBYTES, PLACEMENTS))
def test_state_dict_of_bitsandbytes_loaded(name, placement, assign):
    model = loaded(name, placement)
    logits(model)
    other = formats.saved(formats.plain_model(initializer_range=0.05))
    source = formats.load(other, quantization_config=model.config.quantization_config, device_map=0)
    expected, before = logits(source), [(type(weight), weight.device) for weight in model.parameters()]
    model.load_state_dict(source.state_dict(), assign=assign)
    assert [(type(weight), weight.device) for weight in model.parameters()] == before
    assert_same_logits(model, expected)
    assert_same_logits(formats.load(formats.saved(model), device_map=0), expected)
    assert_same_logits(model.to(1), expected)
    assert_same_logits(source, expected)


@pytest.mark.parametrize("name", BITSANDBYTES)
def test_a_plain_weight_or_one_without_scales_is_refused(name):
    model, key = loaded(name), "model.layers.0.mlp.up_proj.weight"
    expected = logits(model)
    for source, reason in ((formats.plain_model(), "cannot take"), (model, "without its scales")):
        with pytest.raises(ValueError, match=reason):
            model.load_state_dict({key: source.state_dict()[key]}, strict=False)
    assert_same_logits(model, expected)


def test_saving_hqq_is_refused_before_any_file_is_touched(tmp_path):
    model = loaded("HQQ")
    formats.plain_model().save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(ValueError, match="save_quantized"):
            model.save_pretrained(folder)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("name,placement", costly_matrix(able("Copied"), PLACEMENTS))
def test_copied(name, placement):
    model = loaded(name, placement)
    expected = logits(model)
    twin = copy.deepcopy(model)
    assert_same_logits(twin.cuda(1), expected)
    assert_same_logits(model, expected)


@pytest.mark.parametrize("name,placement", costly_matrix(able("LoRA"), PLACEMENTS))
def test_lora(name, placement):
    def gradients(model):
        logits(model)
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
        trained = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
        set_seed(0)
        for weight in trained.values():
            weight.data.copy_(torch.randn(weight.shape) / 20)
        before = gpu_bytes()
        loss = adapted(IDS.to(0), labels=IDS.to(0)).loss
        held = gpu_bytes() - before
        loss.backward()
        return {name: weight.grad.cpu() for name, weight in trained.items()}, held

    (actual, held), (expected, activations) = gradients(loaded(name, placement)), gradients(loaded(name))
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3)
    assert not IS_SIMULATED or held < 1.1 * activations  # the packed weights would add over twice that


@pytest.mark.parametrize("name,placement", costly_matrix(LOADERS, PLACEMENTS))
def test_drafted(name, placement):
    options = {"max_new_tokens": 8, "eos_token_id": None}
    ids = IDS.flip(1)  # after `IDS`, two of GPTQ's logits tie in float16
    expected, model, passes = loaded(name).generate(ids.to(0), **options), loaded(name, placement), []
    model.register_forward_hook(lambda *_: passes.append(1))
    draft = loaded(name).cuda(1)
    actual = model.generate(ids, assistant_model=draft, assistant_confidence_threshold=0, **options)
    assert actual.tolist() == expected.tolist()
    assert (len(passes) == 8) == (name in DRAFT_STEPS_ASIDE)


@pytest.mark.parametrize("name,placement", costly_matrix(LOADERS, ["split", "pinned"]))
def test_replayed(name, placement):
    options = {"max_new_tokens": 8, "eos_token_id": None}
    expected, model = loaded(name).generate(IDS.to(0), **options), loaded(name, placement)
    logits(model)  # compressed-tensors unpacks in a hook, which a replay would skip
    with warnings_of_replay() as warnings:
        assert model.generate(IDS, use_cuda_graph=True, **options).tolist() == expected.tolist()
    assert bool(warnings) == (name in REPLAY_STEPS_ASIDE), warnings


@pytest.mark.parametrize("name", LOADERS)
def test_placed_by_accelerate(name):
    expected = logits(loaded(name))
    assert_same_logits(accelerate.cpu_offload(loaded(name), 0), expected)
    blocks = {"model.layers.0": 0, "model.layers.1": 1, "model.layers.2": "cpu"}
    others = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], 0)
    for device_map in (others | blocks, others | blocks | {"model.layers.2": 1}):
        logits(model := loaded(name))
        assert_same_logits(accelerate.dispatch_model(model, device_map), expected)


@pytest.mark.parametrize("name", [name for name in LOADERS if name != "HQQ"])
def test_an_automatic_map_spills_to_ram_and_disk(name):
    expected, size = used_on_one_gpu(name)
    model = LOADERS[name](device_map="auto", max_memory={0: int(0.9 * size), "cpu": size // 2})
    assert {"cpu", "disk"} & set(model.hf_device_map.values())
    assert_same_logits(model, expected)


@pytest.mark.parametrize("device_map", [0, {"": 0, "model.decoder.layers": "cpu", "model.encoder": "cpu"}])
def test_tied_layers_in_8_bits(device_map):
    """DiffusionGemma's encoder has the weights of its decoder. A list of skipped modules has them quantized."""

    def seeded_logits(model):
        set_seed(0)
        return logits(model)

    plain = tiny_configs.tiny_model(next(entry for entry in entries() if entry.model_type == "diffusion_gemma"))
    config = BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=["lm_head"])
    load = functools.partial(type(plain).from_pretrained, formats.saved(plain), quantization_config=config)
    untied = load(device_map=0)
    for layer in untied.model.encoder.modules():
        if "state" in vars(layer):
            layer.weight, layer.state = copy.deepcopy(layer.weight), copy.copy(layer.state)
    torch.testing.assert_close(seeded_logits(load(device_map=device_map)), seeded_logits(untied), rtol=1e-3, atol=1e-3)


def test_the_flag_that_keeps_offloaded_layers_unquantized():
    def config():
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_enable_fp32_cpu_offload=True)

    device_map = {"": 0, "model.layers.1": "cpu"}
    model = formats.while_loading(config)(device_map=device_map)
    assert [layer.mlp.up_proj.weight.dtype for layer in model.model.layers] == [torch.int8, torch.float32, torch.int8]
    assert_same_logits(formats.load(formats.saved(model), device_map=device_map), logits(model))

    quantized = formats.while_loading(config)(device_map=0)
    assert_same_logits(formats.load(formats.saved(quantized), device_map=device_map), logits(quantized))


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_fp8_experts_travel_only_if_they_are_routed_to(place):
    folder = formats.saved(tiny_model("mixtral", hidden_size=64, intermediate_size=64, num_local_experts=16))
    options = {"quantization_config": formats.fp8_config(), "experts_implementation": "eager"}
    reference = formats.by_fp8(folder, device_map=0, **options)
    model = formats.by_fp8(folder, device_map={"": 0, "model.layers.*.mlp.experts": place}, **options)
    assert_same_logits(model, logits(reference))
    if IS_SIMULATED:
        size = sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name)
        with torch.no_grad(), simulated_gpus.count_traffic() as traffic:
            model(IDS[:, :1].to(0))
        assert 1 <= traffic.bytes / (size * 2 / 16) < 1.1


def test_a_layer_whose_kernel_holds_addresses_is_refused_and_nothing_moves():
    model = formats.plain_model().to(0)
    layer = model.model.layers[2].mlp.up_proj
    layer.register_buffer("qweight", torch.zeros(2, 2, device=0))
    layer.q_handle = 1
    for move in (lambda: model.to(1), lambda: model.set_device_map(**PLACEMENTS["RAM"])):
        with pytest.raises(ValueError, match="another `backend`"):
            move()
        assert {weight.device.index for weight in model.parameters()} == {0}


def test_the_table_in_the_docs_says_what_these_tests_hold():
    def row(name):
        cells = [name, *["yes"] * (len(PLACEMENTS) + 1)]
        cells += [NOT_ON_ONE_GPU.get((name, use), "yes") for use in ("Copied", "Saved", "LoRA")]
        cells += ["steps aside" if name in aside else "yes" for aside in (DRAFT_STEPS_ASIDE, REPLAY_STEPS_ASIDE)]
        return f"| {' | '.join(cells)} |"

    table = "\n".join(map(row, LOADERS))
    assert table in (Path(__file__).parents[2] / "docs" / "quantization.md").read_text(), table
