"""What an offloaded model holds on the GPU and fetches, counted on simulated GPUs, and how its moves scale."""

import gc
import tempfile
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import peft
import torch

import simulated_gpus
from transformers import AutoConfig, AutoModelForCausalLM, logging, plan_placement


SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
EXPERTS, ROUTED = 16, 2
MIXTURE = SIZES | {"num_hidden_layers": 2, "num_experts_per_tok": ROUTED}
MIXTURES: dict[str, dict[str, Any]] = {
    "mixtral": MIXTURE | {"num_local_experts": EXPERTS},
    "qwen3_moe": MIXTURE | {"num_experts": EXPERTS, "moe_intermediate_size": 128},
    "gpt_oss": MIXTURE | {"num_local_experts": EXPERTS},
    "dbrx": {
        "vocab_size": 512,
        "d_model": 256,
        "n_heads": 4,
        "n_layers": 2,
        "attn_config": {"kv_n_heads": 4, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 256, "ffn_hidden_size": 512, "moe_num_experts": EXPERTS, "moe_top_k": ROUTED},
    },
}
TRAINED: dict[str, dict[str, Any]] = {
    "llama": SIZES,
    "qwen3": SIZES,
    "mixtral": SIZES | {"num_local_experts": 4, "intermediate_size": 256},
}
TOKENS = 16
DEPTHS = (100, 1000)


def built(kind: str, settings: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))


def bytes_of(module: Any) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def training_peak(kind: str, has_adapter: bool, is_checkpointed: bool) -> float:
    """With activations. Over the model's weights, or without an adapter over one block's weights and gradients."""
    gc.collect()
    model = built(kind, TRAINED[kind]).train()
    unit = bytes_of(model) if has_adapter else 2 * bytes_of(model.model.layers[0])
    model.set_device_map({"": "cpu", "model.norm": 0})
    if is_checkpointed:
        model.activation_checkpointing_enable()
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    ids = torch.arange(TOKENS)[None]
    torch.cuda.reset_peak_memory_stats()
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    return torch.cuda.max_memory_allocated() / unit


@torch.no_grad()
def fetched_over_needed(kind: str) -> float:
    model = built(kind, MIXTURES[kind]).eval()
    experts = [name for name, _ in model.named_modules() if name.endswith(".experts")]
    needed = sum(bytes_of(model.get_submodule(name)) for name in experts) * ROUTED / EXPERTS
    model.set_device_map({"": 0} | dict.fromkeys(experts, "cpu"))
    with simulated_gpus.count_traffic() as traffic:
        for token in range(TOKENS):
            model(torch.tensor([[token]], device=0))
    return traffic.bytes / TOKENS / needed


def seconds_of_moves(layers: int) -> dict[str, float]:
    sizes = {"num_hidden_layers": layers, "hidden_size": 16, "intermediate_size": 16, "head_dim": 4}
    model = built("llama", SIZES | sizes)
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model("llama", **SIZES | {"num_hidden_layers": layers}).save_pretrained(folder)
        memory = {0: f"{layers + 100}MiB", "cpu": "64GiB"}
        works: dict[str, Callable[[], Any]] = {
            "move to RAM": lambda: model.set_device_map({"": 0, "model.layers.*": "cpu"}),
            "move to disk": lambda: model.set_device_map({"": 0, "model.layers.*": "disk"}, offload_folder=folder),
            "cast": model.double,
            "gather": model.cpu,
            "plan": lambda: plan_placement(folder, max_memory=memory, max_length=16),
        }
        seconds = {}
        for name, work in works.items():
            gc.collect()
            start = time.process_time()
            work()
            seconds[name] = time.process_time() - start
    return seconds


def main() -> None:
    logging.set_verbosity_error()
    for has_adapter, title in ((True, "A LoRA step's peak over the model"), (False, "A full step's over one block")):
        for is_checkpointed in (False, True):
            peaks = ", ".join(f"{kind} {training_peak(kind, has_adapter, is_checkpointed):.2f}" for kind in TRAINED)
            print(f"{title}, {'with' if is_checkpointed else 'without'} checkpointing: {peaks}")
    print("Bytes fetched over needed:", ", ".join(f"{kind} {fetched_over_needed(kind):.2f}" for kind in MIXTURES))

    seconds_of_moves(4)  # imports
    repeats = [[seconds_of_moves(layers) for layers in DEPTHS] for _ in range(3)]
    ratios = {name: median(deep[name] / shallow[name] for shallow, deep in repeats) for name in repeats[0][0]}
    print("Time for ten times the layers:", ", ".join(f"{name} {ratio:.1f}" for name, ratio in ratios.items()))


if __name__ == "__main__":
    main()
