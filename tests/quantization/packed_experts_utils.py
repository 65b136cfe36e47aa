"""Tiny mixtures, and what each should compute once its experts are quantized. Nothing here uses our packed code."""

import copy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from transformers import BitsAndBytesConfig, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ..placement_utils import DECODER, build, reloaded, scratch_folder


SIZES = DECODER | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.2}
# More than 10 experts, whose names in a checkpoint do not sort as their numbers do.
ROUTING = {"num_local_experts": 12, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": ("MixtralForCausalLM", SIZES | ROUTING),
    # No matrix is a whole number of blocks.
    "qwen": ("Qwen3MoeForCausalLM", SIZES | ROUTING | {"hidden_size": 40, "moe_intermediate_size": 20}),
    # Its checkpoints have fused experts.
    "granite": ("GraniteMoeForCausalLM", SIZES | ROUTING),
    # Transposed, interleaved and biased
    "gpt_oss": ("GptOssForCausalLM", SIZES | ROUTING | {"head_dim": 16}),
    # No gate
    "nemotron": (
        "NemotronHForCausalLM",
        {name: size for name, size in SIZES.items() if name != "num_hidden_layers"}
        | {"layers_block_type": ["attention", "moe"], "head_dim": 16, "n_routed_experts": 12}
        | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32},
    ),
}
FORMATS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "nested": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True, "llm_int8_threshold": 0.0},
}
IDS = torch.arange(3, 27).view(2, 12)


def mixture(name, **overrides):
    class_name, settings = MIXTURES[name]
    model = build(class_name, **copy.deepcopy(settings | overrides))
    for weight_name, weight in model.named_parameters():
        if weight_name.endswith("proj_bias"):
            torch.nn.init.normal_(weight, std=0.2)
    return model


def experts_in(model):
    return [module for path, module in model.named_modules() if path.endswith(".experts")]


def quantized(model, kind, device_map=0, **settings):
    return reloaded(model, device_map=device_map, quantization_config=BitsAndBytesConfig(**FORMATS[kind] | settings))


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids.to(model.device)).logits.cpu()


def bnb_linear(matrix, kind, **settings):
    """The layer that 4.x had for one matrix."""
    import bitsandbytes as bnb

    shape = matrix.shape[::-1]
    if kind == "int8":
        layer = bnb.nn.Linear8bitLt(*shape, bias=False, has_fp16_weights=False)
    else:
        quant_type = FORMATS[kind]["bnb_4bit_quant_type"]
        layer = bnb.nn.Linear4bit(
            *shape, False, compress_statistics=kind == "nested", quant_type=quant_type, **settings
        )
    layer.weight.data = matrix.detach().cpu().clone(memory_format=torch.contiguous_format)
    return layer.to("cuda:0")


def rounded(matrix, kind):
    import bitsandbytes as bnb

    weight = bnb_linear(matrix, kind).weight
    if kind == "int8":
        return bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    return bnb.functional.dequantize_4bit(weight.data, weight.quant_state)


@torch.no_grad()
def with_rounded_experts(model, kind):
    """Upstream's plain experts, with the values of a layer of bitsandbytes for each matrix."""
    reference = quantized(model, kind, llm_int8_skip_modules=["experts", "lm_head"])
    reference.set_experts_implementation("eager")
    for experts in experts_in(reference):
        for name, weight in experts.named_parameters(recurse=False):
            if weight.ndim == 3:
                for matrix in weight.mT if experts.is_transposed else weight:
                    for part in matrix.chunk(2 if name == "gate_up_proj" else 1):
                        part.copy_(rounded(part, kind))
    return reference


def saved(model, **options):
    folder = scratch_folder()
    model.save_pretrained(folder, **options)
    return folder


def tensors_in(folder):
    return {name: tensor.clone() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}


def rewrite(folder, tensors):
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def checkpoint_of_4x(model, kind, **settings):
    """As 4.46.3 writes it: each matrix of a block is a layer of bitsandbytes, the router's too."""
    folder = saved(model)
    tensors = tensors_in(folder)
    for name, matrix in list(tensors.items()):
        if ".layers." in name and matrix.ndim == 2:
            layer = bnb_linear(matrix, kind, **settings)
            tensors |= {key: value.cpu() for key, value in layer.state_dict(prefix=name[: -len("weight")]).items()}
    rewrite(folder, tensors)
    config = copy.deepcopy(model.config)
    config.quantization_config = BitsAndBytesConfig(
        **FORMATS[kind], **{f"bnb_4bit_{name}": value for name, value in settings.items()}
    )
    config.save_pretrained(folder)
    return folder


def mxfp4_checkpoint(**overrides):
    """Its folder, and a plain model with the values that upstream unpacks from it."""
    model = mixture("gpt_oss", **overrides)
    folder = saved(model)
    tensors = tensors_in(folder)
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    rewrite(folder, tensors)
    config = copy.deepcopy(model.config)
    config.quantization_config = Mxfp4Config()
    config.save_pretrained(folder)
    model.set_experts_implementation("eager")
    return folder, model


def assert_close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
