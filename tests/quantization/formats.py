"""A tiny Llama in each quantized format. Each loader takes the placement arguments of `from_pretrained`."""

import functools
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import simulated_gpus
import transformers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from ..placement_utils import scratch_folder, tiny_model


SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 4, "head_dim": 32, "initializer_range": 0.1, "attention_bias": True}
GROUP = 32


def plain_model(**changes):
    model = tiny_model("llama", **SIZES | changes)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(std=0.1)
    return model


def saved(model):
    model.save_pretrained(folder := scratch_folder())
    return folder


@functools.cache
def plain_checkpoint():
    return saved(plain_model())


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, offload_folder=scratch_folder(), **options)


def while_loading(make_config):
    return lambda **options: load(plain_checkpoint(), quantization_config=make_config(), **options)


def repacked(pack, settings):
    """A checkpoint in which `pack` gives the tensors of each linear layer of a block, by their names in it."""
    folder = Path(saved(plain_model()))
    tensors = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        is_packed = ".layers." in name and weight.ndim == 2
        prefix = name.removesuffix("weight")
        tensors |= (
            {prefix + leaf: part.contiguous() for leaf, part in pack(weight).items()} if is_packed else {name: weight}
        )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def four_bit(kind, is_nested=False):
    return lambda: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=is_nested)


def in_groups(weight):
    """Values from 0 to 15 around 8, and a scale for each group. Both have a row for each input or group."""
    scales = (weight.unflatten(1, (-1, GROUP)).abs().amax(-1) / 7).half()
    return ((weight / scales.repeat_interleave(GROUP, 1)).round() + 8).long().T, scales.T


def eight_to_a_word(values, order=range(8)):
    """Along the last dimension."""
    return (values.unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


@functools.cache
def gptq_checkpoint():
    def pack(weight):
        values, scales = in_groups(weight)
        zeros = eight_to_a_word(torch.full(scales.shape, 7))  # the format stores one less
        groups = torch.arange(len(values), dtype=torch.int32) // GROUP
        return {"qweight": eight_to_a_word(values.T).T, "qzeros": zeros, "scales": scales, "g_idx": groups}

    return repacked(pack, {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "backend": "torch"})


@functools.cache
def awq_checkpoint():
    def pack(weight):
        values, scales = in_groups(weight)
        zeros = eight_to_a_word(torch.full(scales.shape, 8))
        return {"qweight": eight_to_a_word(values, (0, 2, 4, 6, 1, 3, 5, 7)), "qzeros": zeros, "scales": scales}

    return repacked(pack, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "backend": "torch_awq"})


def by_gptqmodel(checkpoint):
    def loader(**options):
        if simulated_gpus.is_installed() and "gptqmodel" not in sys.modules:
            pytest.skip("it must be imported before there seems to be a GPU, as `make downstream` does")
        pytest.importorskip("gptqmodel")
        return load(checkpoint(), dtype=torch.float16, **options)

    return loader


@functools.cache
def compressed_checkpoint():
    from compressed_tensors.compressors import pack_to_int32

    def pack(weight):
        scale = weight.abs().amax(1, keepdim=True) / 7
        packed = pack_to_int32((weight / scale).round().to(torch.int8), 4)
        return {"weight_packed": packed, "weight_scale": scale, "weight_shape": torch.tensor(weight.shape)}

    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "channel"}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
    return repacked(pack, settings | {"quantization_status": "compressed", "config_groups": {"all": scheme}})


@functools.cache
def gguf_checkpoint():
    import gguf

    model, folder = plain_model(attention_bias=False), scratch_folder()
    writer = gguf.GGUFWriter(f"{folder}/model.gguf", "llama")
    sizes = {"context_length": 128, "embedding_length": 128, "block_count": 3, "feed_forward_length": 256}
    sizes |= {"head_count": 4, "head_count_kv": 4, "layer_norm_rms_eps": 1e-6, "rope_dimension_count": 32}
    sizes |= {"vocab_size": 64, "tokenizer_model": "gpt2", "token_list": [chr(48 + each) for each in range(64)]}
    for field, value in (sizes | {"name": "llama", "file_type": 7}).items():
        getattr(writer, f"add_{field}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 3)
    for name, weight in model.state_dict().items():
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder


def torchao_config():
    from torchao.quantization import Int8WeightOnlyConfig

    return transformers.TorchAoConfig(Int8WeightOnlyConfig())


def by_hqq(**placement):
    """With HQQ's own code, since upstream's `HqqConfig` raises on one device too."""
    from hqq.core.quantize import BaseQuantizeConfig
    from hqq.models.hf.base import AutoHQQHFModel

    model = plain_model()
    AutoHQQHFModel.quantize_model(model, BaseQuantizeConfig(nbits=4, group_size=64), torch.float32, "cuda:0")
    return model.set_device_map(**placement)


def fp8_linear_twin(states, weight, scales, block_size=None, bias=None, *_, **__):
    """Like the kernel, it takes only tensors that are on the GPU."""
    assert states.device == weight.device == scales.device and weight.element_size() == 1
    scales = scales.clone().repeat_interleave(block_size[0], 0).repeat_interleave(block_size[1], 1)
    return torch.nn.functional.linear(states, (weight.float() * scales).to(states.dtype), bias)


def fp8_config():
    return transformers.FineGrainedFP8Config(weight_block_size=(32, 32))


def by_fp8(folder=None, **options):
    """Simulated GPUs are too old for it."""
    options |= {} if folder else {"quantization_config": fp8_config()}
    with mock.patch("torch.cuda.get_device_capability", lambda *_: (9, 0)):
        return load(folder or plain_checkpoint(), **options)


LOADERS = {
    "bitsandbytes 8-bit": while_loading(lambda: BitsAndBytesConfig(load_in_8bit=True)),
    "bitsandbytes NF4": while_loading(four_bit("nf4")),
    "bitsandbytes FP4, nested": while_loading(four_bit("fp4", is_nested=True)),
    "GPTQ": by_gptqmodel(gptq_checkpoint),
    "AWQ": by_gptqmodel(awq_checkpoint),
    "compressed-tensors": lambda **options: load(compressed_checkpoint(), **options),
    "torchao": while_loading(torchao_config),
    "quanto": while_loading(lambda: transformers.QuantoConfig("int8")),
    "FP8": by_fp8,
    "GGUF": lambda **options: load(gguf_checkpoint(), gguf_file="model.gguf", **options),
    "HQQ": by_hqq,
}
