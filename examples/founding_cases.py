"""
The cases of `demo.py`. Each prints what it ran, and returns whether the result equals that of one GPU.

The drafts use real checkpoints. Those of Mixtral, NLLB-MoE and Falcon take 14 to 220 GB, so these three are built
small, with made-up weights.
"""

import functools
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from accelerate import init_empty_weights, load_checkpoint_and_dispatch

from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    FalconConfig,
    MixtralConfig,
    NllbMoeConfig,
    PreTrainedConfig,
)


TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
NEW_TOKENS = 24

# Large weights make each token depend on every layer.
SMALL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
MADE_UP_PROMPT = {"input_ids": torch.tensor([[17, 42, 99, 7, 150, 63]]), "attention_mask": torch.ones(1, 6).long()}


def draft_on_a_second_gpu() -> bool:
    """A draft on a second GPU"""
    return run_with_draft(target_map={"": 0}, draft_device="cuda:1")


def draft_on_the_cpu() -> bool:
    """A draft on the CPU, for a target on two GPUs"""
    second_half = {f"model.layers.{layer}": 1 for layer in range(16, 32)}
    return run_with_draft(target_map={"": 0} | second_half, draft_device="cpu")


def dola_on_a_split_mixtral() -> bool:
    """DoLa on a split Mixtral (made-up weights; DoLa is not replayed)"""
    whole = made_up(AutoModelForCausalLM, MixtralConfig(**SMALL, intermediate_size=64, num_key_value_heads=2))
    split = reloaded(
        whole, device_map={"": 0, "model.layers.2": 1, "model.layers.3": 1, "model.norm": 1, "lm_head": 1}
    )
    describe("Model", split)
    dola = {"dola_layers": "high", "repetition_penalty": 1.2}
    return compare("DoLa", split, MADE_UP_PROMPT, on_one_gpu(whole, MADE_UP_PROMPT, **dola), **dola)


def nllb_moe_on_four_gpus() -> bool:
    """NLLB-MoE on four GPUs (made-up weights; its loop over experts is not replayed)"""
    widths = {"vocab_size": 256, "d_model": 64, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "init_std": 0.3}
    config = NllbMoeConfig(**widths, encoder_layers=8, decoder_layers=8, num_experts=16)
    whole = made_up(AutoModelForSeq2SeqLM, config)
    split = reloaded(whole, device_map="auto", max_memory=shares_of(whole, gpus=min(4, torch.cuda.device_count())))
    describe("Model", split)
    language = {"forced_bos_token_id": 200}
    return compare("Translation", split, MADE_UP_PROMPT, on_one_gpu(whole, MADE_UP_PROMPT, **language), **language)


def falcon_through_accelerate() -> bool:
    """Falcon by load_checkpoint_and_dispatch (made-up weights)"""
    whole = made_up(AutoModelForCausalLM, FalconConfig(**SMALL, tie_word_embeddings=False))
    with init_empty_weights():
        empty = AutoModelForCausalLM.from_config(whole.config).eval()
    with TemporaryDirectory() as folder:
        whole.save_pretrained(folder)
        # A wrong class name, which lets the map cut through a layer
        options = {"max_memory": shares_of(whole, gpus=2), "no_split_module_classes": ["DecoderLayer"]}
        split = load_checkpoint_and_dispatch(empty, folder, device_map="auto", **options)
    describe("Model", split)
    expected = on_one_gpu(whole, MADE_UP_PROMPT)
    plain = compare("Plain", split, MADE_UP_PROMPT, expected)
    replayed = compare("Replayed", split, MADE_UP_PROMPT, expected, use_cuda_graph=True)
    return plain and replayed


CASES = [
    draft_on_a_second_gpu,
    draft_on_the_cpu,
    dola_on_a_split_mixtral,
    nllb_moe_on_four_gpus,
    falcon_through_accelerate,
]


def run_with_draft(target_map: dict[str, int], draft_device: str) -> bool:
    inputs, expected, text = plain_answer()
    target, draft = load(TARGET, target_map), load(DRAFT, draft_device)
    describe(f"Target {TARGET}", target)
    describe(f"Draft {DRAFT}", draft)
    print(f"   {QUESTION} {text}")
    drafted = compare("Drafted", target, inputs, expected, assistant_model=draft)
    replayed = compare("Drafted and replayed", target, inputs, expected, assistant_model=draft, use_cuda_graph=True)
    return drafted and replayed


@functools.cache
def plain_answer() -> tuple[dict[str, torch.Tensor], list[int], str]:
    """The question's inputs, and the target's tokens and answer on one GPU."""
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    chat = [{"role": "user", "content": QUESTION}]
    inputs = dict(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt"))
    tokens = on_one_gpu(load(TARGET, "cuda:0"), inputs)
    return inputs, tokens, tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def load(name: str, device_map: dict[str, int] | str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map=device_map)


def made_up(auto_class: Any, config: PreTrainedConfig) -> Any:
    torch.manual_seed(0)
    return auto_class.from_config(config).eval()


def reloaded(model: Any, **placement: Any) -> Any:
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, **placement)


def shares_of(model: Any, gpus: int) -> dict[int, int]:
    """A `max_memory` under which the model needs all of the GPUs."""
    return dict.fromkeys(range(gpus), int(1.4 * model.get_memory_footprint() / gpus))


def describe(role: str, model: Any) -> None:
    devices = sorted({str(weight.device) for weight in model.parameters()})
    print(f"   {role} on {', '.join(devices)}")


def on_one_gpu(model: Any, inputs: dict[str, torch.Tensor], **options: Any) -> list[int]:
    on_gpu = {name: tensor.to("cuda:0") for name, tensor in inputs.items()}
    return model.to("cuda:0").generate(**on_gpu, max_new_tokens=NEW_TOKENS, **options)[0].tolist()


def compare(title: str, model: Any, inputs: dict[str, torch.Tensor], expected: list[int], **options: Any) -> bool:
    """Generates from inputs on the CPU, and prints whether the tokens are the `expected` ones."""
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, **options)[0].tolist()
    graphs = f" ({replay.call_count} graph launches)" if options.get("use_cuda_graph") else ""
    print(f"   {title}{graphs}: equals one GPU: {'yes' if tokens == expected else 'NO'}")
    return tokens == expected
