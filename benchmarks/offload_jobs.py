"""The worker's measurements of offloading: times and memory on a GPU, and bytes on simulated ones."""

import functools
import gc
import resource
import time
from typing import Any

import torch
from models import chain_pair

from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig, Qwen3MoeConfig


# 12 of the 48 layers of Qwen3-30B-A3B.
MIXTURE = {"hidden_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 32, "head_dim": 128}
MIXTURE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SMALL_MIXTURE = MIXTURE | {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "head_dim": 8,
    "moe_intermediate_size": 32,
    "vocab_size": 512,
}


@functools.lru_cache(maxsize=1)
def offloaded(shape: str, is_pinned: bool, is_small: bool) -> tuple[Any, Any, int]:
    """The model, its draft, and the bytes in RAM that one token needs."""
    if shape.endswith("dense"):
        model, draft = chain_pair("cuda:0", is_small)
        depth, share = model.config.num_hidden_layers, 1.0
        in_ram = [f"model.layers.{layer}" for layer in range(depth // 2, depth)]
    else:
        torch.manual_seed(0)
        config, draft = Qwen3MoeConfig(eos_token_id=None, **SMALL_MIXTURE if is_small else MIXTURE), None
        with torch.device("cuda:0"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        in_ram = [f"model.layers.{layer}.mlp.experts" for layer in range(config.num_hidden_layers)]
        share = config.num_experts_per_tok / config.num_experts
    # Stock takes no entry inside another.
    parents = {name.rpartition(".")[0] for name, _ in [*model.named_parameters(), *model.named_buffers()]}
    device_map: dict[str, Any] = {
        name: 0 for name in parents if not f"{name}.".startswith(tuple(f"{each}." for each in in_ram))
    }
    options = {"device_map": device_map | dict.fromkeys(in_ram, "cpu")} | (
        {"offload_pinned": True} if is_pinned else {}
    )
    if shape.startswith("4-bit"):
        settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": model.dtype}
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = model.cpu()
    loaded = type(model).from_pretrained(
        None, config=model.config, state_dict=model.state_dict(), dtype=model.dtype, **options
    )
    needed = share * sum(_bytes(weight) for name in in_ram for weight in loaded.get_submodule(name).parameters())
    return loaded, draft, int(needed)


def _bytes(weight: Any) -> int:
    state = getattr(weight, "quant_state", None)
    return weight.nbytes + (0 if state is None else state.absmax.nbytes)


def _run(shape: str, way: str, is_small: bool, length: int, tokens: int) -> list[int]:
    model, draft, _ = offloaded(shape, "pinned" in way, is_small)
    options: dict[str, Any] = {"use_cuda_graph": True} if "replayed" in way else {}
    if "draft" in way:
        draft.generation_config = GenerationConfig(num_assistant_tokens=8, assistant_confidence_threshold=0)
        options["assistant_model"] = draft
    ids = (3 + torch.arange(length, device="cuda:0") % 500)[None]
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **options)[0].tolist()


def offload_time(shape: str, way: str, is_small: bool) -> dict[str, Any]:
    def seconds(length: int, tokens: int) -> float:
        start = time.perf_counter()
        _run(shape, way, is_small, length, tokens)
        return time.perf_counter() - start

    tokens = 40 if "pinned" in way or "draft" in way else 4  # hooks take seconds for each
    seconds(16, tokens)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    speed = (tokens - 1) / (seconds(16, tokens) - seconds(16, 1))
    result = {
        "speed": speed,
        "gpu": torch.cuda.max_memory_allocated(),
        "needed": offloaded(shape, "pinned" in way, is_small)[2],
    }
    prompts = [seconds(length // (16 if is_small else 1), 1) for length in (512, 4096)]
    return result | {"prompts": prompts, "ram": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


def offload_bytes(shape: str, way: str) -> dict[str, Any]:
    from simulated_gpus import count_traffic

    totals = []
    for tokens in (2, 2, 6):  # the first call loads the model
        with count_traffic() as traffic:
            text = _run(shape, way, True, 8, tokens)
        totals.append(traffic.bytes)
    return {"share": (totals[2] - totals[1]) / 4 / offloaded(shape, "pinned" in way, True)[2], "tokens": text}


def bus_speed() -> dict[str, Any]:
    """Bytes a second from locked RAM."""
    source = torch.empty(2**28, dtype=torch.uint8, pin_memory=True)
    destination = source.to("cuda:0")
    start = time.perf_counter()
    destination.copy_(source)
    return {"speed": source.nbytes / (time.perf_counter() - start)}
