"""The plan against the measured peak, on simulated GPUs and on real ones."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import simulated_gpus
from transformers import BitsAndBytesConfig, plan_placement

from ..matrices import costly_matrix
from ..placement_utils import ARCHITECTURES, DECODER, IMAGE_TOKEN, VISION, build, scratch_folder
from .test_planner import GIB, config_only, need, saved


pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# A real allocator rounds, and a real model's logits are small beside the rest.
WIDTH, LENGTH = (32, 192) if simulated_gpus.is_installed() else (512, 2048)
TEXT = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": 3, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": LENGTH}
SEQ2SEQ = {"d_model": WIDTH, "encoder_ffn_dim": 4 * WIDTH, "decoder_ffn_dim": 4 * WIDTH}
TOWER = VISION | {"model_type": "clip_vision_model", "hidden_size": WIDTH, "image_size": 48, "patch_size": 4}
SIZES = {
    "llama": TEXT,
    "mixtral": TEXT,
    "sliding": TEXT | {"sliding_window": 32},
    "hybrid": TEXT | {"num_hidden_layers": 4},
    "gpt2": {"n_embd": WIDTH, "n_positions": LENGTH},
    "llava": {"text_config": DECODER | TEXT | {"model_type": "llama"}, "vision_config": TOWER},
    "bart": SEQ2SEQ | {"max_position_embeddings": LENGTH},
    "t5": {"d_model": WIDTH, "d_ff": 4 * WIDTH},
    "whisper": SEQ2SEQ | {"max_source_positions": LENGTH, "max_target_positions": 16},
}


def inputs_of(model, rows, length):
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(rows, 8, 2 * LENGTH).to(0, model.dtype)}
    inputs = {
        "input_ids": torch.randint(3, IMAGE_TOKEN, (rows, length)),
        "attention_mask": torch.ones(rows, length).long(),
    }
    inputs["attention_mask"][1:, :2] = 0
    if model.config.model_type == "llava":
        inputs["input_ids"][:, 4:148] = IMAGE_TOKEN
        inputs["pixel_values"] = torch.randn(rows, 3, 48, 48, dtype=model.dtype)
    return {name: value.to(0) for name, value in inputs.items()}


def planned_over_peak(kind, rows=1, dtype="float32", device_map=0, quantization_config=None, **options):
    name, settings = ARCHITECTURES[kind]
    original = build(name, **settings | SIZES[kind])
    folder, loading = saved(original), {"dtype": dtype, "quantization_config": quantization_config}
    device_map = device_map if isinstance(device_map, dict) else {"": device_map}
    length = LENGTH // 3 if kind in ("bart", "t5") else LENGTH  # they take a step for each token
    plan = plan_placement(
        folder, None, {0: "1TB", "cpu": "1TB"}, rows, length, device_map=device_map, **loading, **options
    )

    torch.ones(8, 8, device=0) @ torch.ones(8, 8, device=0)  # cuBLAS's workspace is the runtime's
    gc.collect()
    before = torch.cuda.memory_allocated(0)
    model = type(original).from_pretrained(folder, device_map=plan, offload_folder=scratch_folder(), **loading)
    torch.cuda.reset_peak_memory_stats(0)
    count = 15 if kind == "whisper" else length - 1 if model.config.is_encoder_decoder else 2
    inputs = inputs_of(model, rows, length if model.config.is_encoder_decoder else length - count)
    model.generate(**inputs, max_new_tokens=count - (kind == "whisper"), eos_token_id=None, **options)
    return (10**12 - plan.free()[0]) / (torch.cuda.max_memory_allocated(0) - before)


@pytest.mark.parametrize("kind,batch", costly_matrix(SIZES, [(1, "float32"), (3, "bfloat16")]))
def test_each_kind_of_model(kind, batch):
    rows, dtype = batch
    assert 1 <= planned_over_peak(kind, rows, dtype) <= 1.3


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"rows": 3}),
        ("llama", {"dtype": "float16"}),
        ("llama", {"num_beams": 3}),
        ("llama", {"prefill_chunk_size": LENGTH // 4}),
        ("sliding", {"prefill_chunk_size": LENGTH // 4, "rows": 2}),
        ("llama", {"dtype": "float16", "quantization_config": BitsAndBytesConfig(load_in_4bit=True)}),
        ("llama", {"dtype": "float16", "device_map": {"": 0, "model.embed_tokens": "cpu", "model.layers.1": "disk"}}),
        ("mixtral", {"dtype": "float16", "device_map": {"": 0, "*.experts": "cpu"}}),
    ],
)
def test_each_way_to_run(kind, settings):
    assert 1 <= planned_over_peak(kind, **settings) <= 1.3


@pytest.mark.parametrize("compute_dtype", ["float32", "float16"])
def test_packed_experts(compute_dtype):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=compute_dtype)
    assert 1 <= planned_over_peak("mixtral", dtype="float16", quantization_config=config) <= 1.5


@pytest.mark.parametrize("kind", ["llama", "sliding"])
def test_a_replayed_call_and_the_next(kind):
    """The cache outweighs the rest here. Keys are not grouped, as a simulated graph holds each layer's copies."""
    name, settings = ARCHITECTURES[kind]
    sizes = {"num_hidden_layers": 8, "num_key_value_heads": 4, "max_position_embeddings": 4 * LENGTH}
    original = build(name, **settings | SIZES[kind] | sizes)
    folder, length = saved(original), 3 * LENGTH
    options = {"max_memory": {0: "1TB"}, "max_length": length, "prefill_chunk_size": LENGTH // 2}
    plain, replayed = (10**12 - plan_placement(folder, use_cuda_graph=on, **options).free()[0] for on in (False, True))

    torch.ones(8, 8, device=0) @ torch.ones(8, 8, device=0)
    gc.collect()
    before = torch.cuda.memory_allocated(0)
    model = original.to(0)
    torch.cuda.reset_peak_memory_stats(0)
    for _ in range(2):
        inputs = inputs_of(model, 1, length - 4)
        model.generate(
            **inputs, max_new_tokens=4, eos_token_id=None, prefill_chunk_size=LENGTH // 2, use_cuda_graph=True
        )
    peak = torch.cuda.max_memory_allocated(0) - before
    assert plain < peak
    if simulated_gpus.is_installed():  # a real graph also has a workspace of cuBLAS's
        assert 1 <= replayed / peak <= 1.3


def test_without_the_flash_kernel():
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        assert 1 <= planned_over_peak("llama", dtype="float16") <= 1.3


@pytest.mark.parametrize(("dtype", "has_flash", "peak"), [("float32", True, 6591), ("float16", False, 5717)])
def test_peaks_that_an_h200_had(dtype, has_flash, peak):
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 8, "num_key_value_heads": 8}
    with nullcontext() if has_flash else sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        planned = need(config_only(sizes | {"num_attention_heads": 32}), dtype=dtype, max_length=4096)
    assert 1 <= planned / (peak * GIB / 1024) <= 1.3
