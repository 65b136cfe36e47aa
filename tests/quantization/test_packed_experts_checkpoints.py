"""Checkpoints of bitsandbytes with quantized experts: those of 4.x, and ours."""

import os
import subprocess
import sys
import unittest
from pathlib import Path

import pytest
import torch
from parameterized import parameterized

import transformers
from sweep.entries import Entry
from sweep.tiny_configs import tiny_model
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, BitsAndBytesConfig, MixtralForCausalLM
from transformers.quantizers.base import SequentialLlama4TextExperts
from transformers.testing_utils import require_bitsandbytes, require_torch_gpu

from ..matrices import costly_matrix
from .packed_experts_utils import (
    FORMATS,
    MIXTURES,
    assert_equal,
    checkpoint_of_4x,
    experts_in,
    logits,
    mixture,
    quantized,
    rewrite,
    rounded,
    saved,
    tensors_in,
    with_rounded_experts,
)


STOCK = Path(__file__).parents[2] / "build" / f"stock-{transformers.__version__}"
LLAMA_4 = Entry("causal", "llama4_text", "Llama4ForCausalLM")
REGROUPED = {
    "fused": Entry("causal", "lara_mini", "LaraMiniForCausalLM"),
    "split": Entry("image-text", "minimax_m3_vl", "MiniMaxM3SparseForConditionalGeneration"),
}
LOAD_EACH = """
import sys
from transformers import AutoModelForCausalLM
for folder in sys.argv[1:]:
    try:
        AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
        print("loaded")
    except RuntimeError:
        print("failed")
"""


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, device_map=0, **options)


def assert_survives_a_save(plain, kind):
    options = {"device_map": 0, "quantization_config": BitsAndBytesConfig(**FORMATS[kind])}
    model = type(plain).from_pretrained(saved(plain), **options)
    loaded, report = type(plain).from_pretrained(saved(model), device_map=0, output_loading_info=True)
    assert not any(report.values()), report
    assert_equal(loaded.state_dict(), model.state_dict())
    return model


def experts_tensors(folder):
    return {name: tensor for name, tensor in tensors_in(folder).items() if ".experts." in name and tensor.numel()}


@require_bitsandbytes
@require_torch_gpu
class CheckpointTest(unittest.TestCase):
    @parameterized.expand(costly_matrix(["mixtral", "qwen"], FORMATS))
    def test_the_layout_of_4x_is_read_and_written(self, name, kind):
        plain = mixture(name)
        folder = checkpoint_of_4x(plain, kind)
        model = load(folder)
        assert_equal(experts_tensors(saved(model)), experts_tensors(folder))
        assert_equal(experts_tensors(saved(quantized(plain, kind))), experts_tensors(folder))

        assert_equal(model.model.layers[0].mlp.gate.weight, rounded(plain.model.layers[0].mlp.gate.weight, kind))
        for experts, expected in zip(experts_in(model.dequantize()), experts_in(with_rounded_experts(plain, kind))):
            assert_equal(experts.state_dict(), expected.state_dict())

    @parameterized.expand([(False,), (True,)])
    def test_a_conversion_that_goes_by_the_plain_shape(self, is_transposed):
        """Qwen3-VL's checkpoints have either orientation."""
        plain = tiny_model(Entry("image-text", "qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration"))
        folder = saved(plain, save_original_format=False)
        if is_transposed:
            rewrite(folder, tensors_in(folder) | {k: v.mT.contiguous() for k, v in experts_tensors(folder).items()})
        options = {"device_map": 0, "quantization_config": BitsAndBytesConfig(**FORMATS["nf4"])}
        expected = type(plain).from_pretrained(folder).model.language_model.layers[0].mlp.experts.down_proj[1]
        model = type(plain).from_pretrained(saved(type(plain).from_pretrained(folder, **options)), device_map=0)
        assert_equal(experts_in(model.dequantize())[0].down_proj[1], rounded(expected, "nf4"))

    def test_bytes_that_are_stored_as_floats(self):
        folder = checkpoint_of_4x(mixture("mixtral"), "nf4", quant_storage=torch.bfloat16)
        model = load(folder)
        assert_equal(logits(model), logits(load(checkpoint_of_4x(mixture("mixtral"), "nf4"))))
        assert_equal(logits(load(saved(model))), logits(model))

    def test_scales_keep_their_precision_in_a_bfloat16_model(self):
        folder = checkpoint_of_4x(mixture("mixtral"), "nested")
        half, full = (experts_in(load(folder, dtype=dtype))[0] for dtype in (torch.bfloat16, torch.float32))
        assert_equal(half.state_dict(), full.state_dict())

    @parameterized.expand(costly_matrix(MIXTURES, FORMATS))
    def test_round_trips(self, name, kind):
        model = quantized(mixture(name), kind)
        expected = logits(model)
        for options in [{"max_shard_size": "100KB"}, {}, {"save_original_format": False}]:
            model, report = load(saved(model, **options), output_loading_info=True)
            self.assertFalse(any(report.values()), report)
            assert_equal(logits(model), expected)

    @parameterized.expand(["mixtral", "granite"])
    def test_other_ways_to_load(self, name):
        model = quantized(mixture(name), "int8")
        folder = saved(model)
        expected = experts_in(model)[1].state_dict()
        assert_equal(experts_in(AutoModel.from_pretrained(folder, device_map=0))[1].state_dict(), expected)

        inner = AutoModel.from_pretrained(saved(model.model), device_map=0)
        assert_equal(experts_in(inner)[1].state_dict(), expected)

        options = {"config": AutoConfig.from_pretrained(folder), "state_dict": tensors_in(folder), "device_map": 0}
        assert_equal(experts_in(type(model).from_pretrained(None, **options))[1].state_dict(), expected)

        torch.save(tensors_in(folder), Path(folder, "pytorch_model.bin"))
        Path(folder, "model.safetensors").unlink()
        assert_equal(experts_in(load(folder))[1].state_dict(), expected)

    @parameterized.expand(costly_matrix(["mixtral", "granite"], ["nf4", "int8"]))
    def test_plain_experts_beside_quantized_linears_load_as_they_are(self, name, kind):
        model = quantized(mixture(name), kind, llm_int8_skip_modules=["experts", "lm_head"])
        model.config.quantization_config = BitsAndBytesConfig(**FORMATS[kind])  # as earlier releases wrote it
        loaded = load(saved(load(saved(model))))
        assert_equal(experts_in(loaded)[0].state_dict(), experts_in(mixture(name))[0].state_dict())
        assert_equal(logits(loaded), logits(model))

    @parameterized.expand(
        [
            ("mixtral", "nf4", "0.block_sparse_moe.experts.3.w1."),
            ("mixtral", "nested", "0.block_sparse_moe.experts.3.w3.weight.nested_absmax"),
            ("mixtral", "int8", "0.block_sparse_moe.experts.3.w2.SCB"),
            ("mixtral", "nf4", ".w2."),
            ("granite", "int8", "0.block_sparse_moe.experts.down_proj_absmax"),
        ]
    )
    def test_a_checkpoint_that_lacks_a_tensor_is_refused(self, name, kind, lost):
        folder = saved(quantized(mixture(name), kind))
        rewrite(folder, {key: tensor for key, tensor in tensors_in(folder).items() if lost not in key})
        with self.assertRaisesRegex((RuntimeError, ValueError), "conversion of the weights|checkpoint has no"):
            load(folder)

    def test_experts_are_not_initialized_at_random(self):
        with self.assertRaisesRegex(ValueError, "checkpoint has no `model.layers.2.mlp.experts"):
            MixtralForCausalLM.from_pretrained(
                saved(mixture("mixtral")),
                num_hidden_layers=3,
                quantization_config=BitsAndBytesConfig(**FORMATS["nf4"]),
            )

    @parameterized.expand(["nf4", "int8"])
    def test_a_layer_whose_name_ends_in_weight(self, kind):
        assert_survives_a_save(tiny_model(Entry("causal", "qwen4_exp_text", "Qwen4ExpForCausalLM")), kind)

    @parameterized.expand(costly_matrix(REGROUPED, ["nf4", "int8"]))
    def test_linear_layers_that_a_checkpoint_groups_otherwise(self, name, kind):
        plain = tiny_model(REGROUPED[name])
        model = assert_survives_a_save(plain, kind)
        self.assertEqual(tensors_in(saved(model.dequantize())).keys(), tensors_in(saved(plain)).keys())

    @parameterized.expand(["nf4", "int8"])
    def test_llama_4_with_fused_experts(self, kind):
        assert_survives_a_save(tiny_model(LLAMA_4), kind)

    def test_llama_4_with_a_module_for_each_expert(self):
        plain = tiny_model(LLAMA_4)
        for layer in plain.model.layers:
            layer.feed_forward.experts = SequentialLlama4TextExperts(plain.config)
        experts = experts_in(load(checkpoint_of_4x(plain, "nf4")).dequantize())[0]
        assert_equal(experts[1].up_proj.weight, rounded(experts_in(plain)[0][1].up_proj.weight, "nf4"))

    @parameterized.expand(costly_matrix(MIXTURES, FORMATS))
    def test_packed_experts_count_as_plain_ones(self, name, kind):
        plain = mixture(name)
        self.assertEqual(quantized(plain, kind).num_parameters(), plain.num_parameters())

    @pytest.mark.skipif(not STOCK.exists(), reason="needs stock transformers in build/")
    def test_stock_fails_on_what_we_save(self):
        folders = [saved(quantized(mixture(name), kind)) for name in MIXTURES for kind in ("nf4", "int8")]
        readable = saved(quantized(mixture("mixtral"), "nf4", llm_int8_skip_modules=["experts", "lm_head"]))
        command = [sys.executable, "-c", LOAD_EACH, readable, *folders]
        result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(STOCK)}, capture_output=True, text=True)
        self.assertEqual(result.stdout.split(), ["loaded"] + ["failed"] * len(folders), result.stderr[-2000:])
