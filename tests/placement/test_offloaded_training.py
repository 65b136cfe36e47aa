"""Offloaded weights train as on one device, and the GPU holds and fetches little of them."""

import contextlib
import copy
import gc

import accelerate
import peft
import pytest
import torch

import simulated_gpus
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments, set_seed
from transformers.placement.offload import pinned

from ..matrices import matrix
from ..placement_utils import loss_and_gradients, reloaded, scratch_folder, tiny_model
from .test_offload import WAYS, assert_same_logits, is_off_gpu, offloaded


pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore"),
]
needs_counts = pytest.mark.skipif(not simulated_gpus.is_installed(), reason="only simulated GPUs count exactly")
IDS = torch.tensor([[5, 9, 33, 7, 9, 0]])
BATCH = {"input_ids": IDS, "labels": IDS}
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "eos_token_id": None}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 0, "initializer_range": 0.2}
# Each has 16 experts, of which a token uses 2.
MIXTURES = {
    "mixtral": SIZES | {"num_local_experts": 16},
    "gpt_oss": SIZES | {"num_local_experts": 16, "num_experts_per_tok": 2, "head_dim": 16},
    "llama4_text": SIZES | {"num_local_experts": 16, "num_experts_per_tok": 2, "head_dim": 16},
    "jetmoe": SIZES | {"num_local_experts": 16, "num_key_value_heads": 2, "kv_channels": 16},
    "dbrx": {
        "vocab_size": 64,
        "d_model": 64,
        "n_heads": 4,
        "n_layers": 2,
        "attn_config": {"kv_n_heads": 4, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 128, "moe_num_experts": 16, "moe_top_k": 2},
    },
}
MIXTURES["llama4_text"] |= {"intermediate_size_mlp": 128}
EXPERTS = [(kind, None) for kind in MIXTURES] + [("mixtral", "eager"), ("mixtral", "batched_mm")]


def mixture(kind, implementation):
    set_seed(0)
    config = AutoConfig.for_model(kind, **copy.deepcopy(MIXTURES[kind]))
    return AutoModelForCausalLM.from_config(config, experts_implementation=implementation).eval()


def with_experts_in_ram(reference):
    """A copy, and the bytes of its experts."""
    ends = (".experts", "mlp.input_linear", "mlp.output_linear")
    names = [name for name, _ in reference.named_modules() if name.endswith(ends) and "attention" not in name]
    size = sum(weight.nbytes for name in names for weight in reference.get_submodule(name).parameters())
    return copy.deepcopy(reference).set_device_map({"": 0} | dict.fromkeys(names, "cpu")), size


def assert_same_gradients(model, reference):
    actual, expected = (loss_and_gradients(each, BATCH) for each in (model, reference))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def growth_of_gpu_memory(work):
    gc.collect()
    before = torch.cuda.memory_allocated(0)
    torch.cuda.reset_peak_memory_stats(0)
    work()
    return torch.cuda.max_memory_allocated(0) - before


def checkpointed(model, kind):
    if kind is not None:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": kind == "reentrant"})
    return model.train()


@pytest.mark.parametrize(
    "architecture,way,checkpointing", matrix(["llama", "mixtral", "t5", "mamba"], WAYS, [None, "plain", "reentrant"])
)
def test_gradients(architecture, way, checkpointing):
    reference = tiny_model(architecture, **({"dropout_rate": 0.0} if architecture == "t5" else {}))
    model = offloaded(reference, way)
    assert_same_gradients(checkpointed(model, checkpointing), checkpointed(reference, checkpointing))
    assert all(is_off_gpu(weight.grad) for weight in model.parameters() if is_off_gpu(weight))


@pytest.mark.parametrize("kind,implementation", EXPERTS)
def test_gradients_of_experts(kind, implementation):
    reference = mixture(kind, implementation)
    assert_same_gradients(with_experts_in_ram(reference)[0], reference)


@needs_counts
@pytest.mark.parametrize("kind,implementation", EXPERTS)
def test_a_token_fetches_and_holds_its_own_experts_alone(kind, implementation):
    reference = mixture(kind, implementation)
    model, size = with_experts_in_ram(reference)
    token = IDS[:, :1].to(0)
    with torch.no_grad(), simulated_gpus.count_traffic() as traffic:
        growth = growth_of_gpu_memory(lambda: model(token))
    assert 1 <= traffic.bytes / (size * 2 / 16) <= 1.1
    assert growth < size / 2 / 4
    assert_same_logits(model, reference)


OPTIMIZERS = {
    "fused": lambda weights: torch.optim.AdamW(weights, lr=1e-2, eps=1e-3, fused=True),
    "default": lambda weights: torch.optim.AdamW(weights, lr=1e-2, eps=1e-3),
    "momentum": lambda weights: torch.optim.SGD(weights, lr=1e-3, momentum=0.9),
}


def step(model, optimizer):
    loss_and_gradients(model, dict.fromkeys(BATCH, IDS.to(model.device)))
    optimizer.step()


def assert_state_is_at_home(optimizer):
    for weight, state in optimizer.state.items():
        moments = [value for value in state.values() if value.shape == weight.shape]
        assert moments and all(is_off_gpu(each) == is_off_gpu(weight) for each in moments)
        assert all(each.device == weight.device for each in moments)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizers_state_follows_its_weights(kind):
    reference = tiny_model("llama")
    model = offloaded(reference, "pinned")
    optimizer, expected = (OPTIMIZERS[kind](each.parameters()) for each in (model, reference))
    moves = [
        lambda: None,
        lambda: model.set_device_map({"": 0, "model.layers": "disk"}, offload_folder=scratch_folder()),
        lambda: model.cuda(0),
        lambda: model.set_device_map({"": 0, "model.layers": "cpu"}, offload_pinned=True),
        lambda: model.set_device_map({"": 0, "lm_head": "cpu"}),
    ]
    for move in moves:
        move()
        step(model, optimizer)
        step(reference, expected)
        assert_state_is_at_home(optimizer)
        torch.testing.assert_close(
            model.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-3, check_device=False
        )


@pytest.mark.parametrize("way,has_adapter", matrix(WAYS, [False, True]))
def test_trainer_trains_and_resumes(way, has_adapter):
    def trained(model, folder, resume=None):
        set_seed(0)
        if has_adapter:
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        arguments = TrainingArguments(
            folder, max_steps=2, save_steps=1, learning_rate=1e-2, adam_epsilon=1e-3, dataloader_pin_memory=False
        )
        arguments._n_gpu = 1
        rows = [{"input_ids": IDS[0], "labels": IDS[0]}] * 16
        Trainer(model, arguments, train_dataset=rows).train(resume)
        return model.state_dict()

    folder = scratch_folder()
    expected = trained(reloaded(tiny_model("llama"), device_map=0), scratch_folder())
    for resume in (None, f"{folder}/checkpoint-1"):
        actual = trained(offloaded(tiny_model("llama"), way), folder, resume)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_device=False)


def deep_model(way):
    """All 16 blocks are offloaded. Also returns the bytes of one."""
    model = tiny_model("llama", hidden_size=256, intermediate_size=512, num_hidden_layers=16, initializer_range=0.02)
    size = sum(weight.nbytes for weight in model.model.layers[0].parameters())
    device_map = {"": 0, "model.layers": way.replace("pinned", "cpu")}
    return model.set_device_map(device_map, offload_folder=scratch_folder(), offload_pinned=way == "pinned"), size


@needs_counts
@pytest.mark.parametrize("way,checkpointing,autocasts", matrix(WAYS, [None, "plain", "reentrant"], [False, True]))
def test_a_lora_step_keeps_no_weights_on_the_gpu(way, checkpointing, autocasts, monkeypatch):
    monkeypatch.setattr(pinned, "MAX_TOKENS_IN_PLACE", 2)
    model, block = deep_model(way)
    model = peft.get_peft_model(checkpointed(model, checkpointing), peft.LoraConfig(target_modules=["q_proj"]))

    def lora_step():
        # Simulated GPUs compute on the CPU, so its autocast is the one that acts. A pinned weight is "on the GPU".
        with torch.autocast("cpu") if autocasts else contextlib.nullcontext():
            loss = model(**BATCH).loss
        loss.backward()

    assert growth_of_gpu_memory(lora_step) < 0.15 * 16 * block
    assert model.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.grad.any()


@needs_counts
@pytest.mark.parametrize("way", WAYS)
def test_a_full_step_holds_less_than_two_blocks(way):
    model, block = deep_model(way)
    optimizer = OPTIMIZERS["fused"](model.parameters())

    def full_step():
        model(**BATCH).loss.backward()
        optimizer.step()

    assert growth_of_gpu_memory(full_step) < 2 * block


@needs_counts
@pytest.mark.parametrize("kind,implementation", [("mixtral", None), ("mixtral", "batched_mm"), ("dbrx", None)])
def test_the_backward_pass_fetches_experts_again(kind, implementation):
    model, size = with_experts_in_ram(mixture(kind, implementation))
    gc.collect()
    before = torch.cuda.memory_allocated(0)
    loss = model(**BATCH).loss
    assert loss.requires_grad and torch.cuda.memory_allocated(0) - before < size / 8


@pytest.mark.parametrize("changed", ["weight", "activation"])
def test_a_change_between_the_two_passes_is_an_error_as_on_one_device(changed):
    model, outputs = offloaded(tiny_model("llama"), "cpu"), []
    with model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *call: outputs.append(call[-1])):
        loss = model(**BATCH).loss
    with torch.no_grad():
        (model.lm_head.weight if changed == "weight" else outputs[0]).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_users_own_hooks_still_get_the_activations():
    reference, packed = tiny_model("llama"), []
    model = offloaded(reference, "cpu")

    def pack(tensor):
        packed.append(tensor.detach())
        return len(packed) - 1

    with torch.autograd.graph.saved_tensors_hooks(pack, packed.__getitem__):
        assert_same_gradients(model, reference)
        packed.clear()
        model(**BATCH)
    assert any(tensor.shape == (1, 6, 32) for tensor in packed)


@needs_counts
def test_a_loaded_optimizer_state_and_cast_gradients_stay_pinned():
    model, block = deep_model("pinned")
    optimizer = OPTIMIZERS["fused"](model.parameters())
    step(model, optimizer)
    state = torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.cpu(), optimizer.state_dict())
    assert growth_of_gpu_memory(lambda: optimizer.load_state_dict(state)) < block
    assert_state_is_at_home(optimizer)
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], check_device=False)

    assert growth_of_gpu_memory(lambda: model.bfloat16().float()) < block
    weight = model.model.layers[0].mlp.up_proj.weight
    assert is_off_gpu(weight.grad) and len(weight._post_accumulate_grad_hooks) == 1


def test_removing_the_hooks_takes_gradients_and_optimizer_state_along():
    reference = tiny_model("llama")
    model = accelerate.cpu_offload(copy.deepcopy(reference).to(0), 0)
    optimizer, expected = (OPTIMIZERS["default"](each.parameters()) for each in (model, reference))
    for _ in range(2):
        step(model, optimizer)
        step(reference, expected)
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-3, check_device=False)
