"""NLLB-MoE and Switch Transformers give the logits of transformers 4.46.3, however they are run."""

import unittest
from itertools import product

import pytest
import torch
from parameterized import parameterized

from transformers import BitsAndBytesConfig
from transformers.testing_utils import require_bitsandbytes, require_torch, require_torch_multi_gpu

from ..matrices import costly_matrix
from ..placement_utils import ALL_OUTPUTS, assert_same_output, blurred, generate, on, placed, placement_map, reloaded
from .references import MODELS, PADDINGS, recorded_logits, reference_inputs, reference_model


FAMILIES = ["nllb", "switch_full_experts"]
OPTIONS = {"max_new_tokens": 8, "eos_token_id": None} | ALL_OUTPUTS


def assert_recorded_logits(model, name, padding, tolerance=1e-4):
    with torch.no_grad():
        logits = model(**reference_inputs(padding)).logits
    torch.testing.assert_close(logits.float().cpu(), recorded_logits(name, padding), rtol=0, atol=tolerance)


def prompts():
    inputs = reference_inputs("padded")
    return {name: inputs[name] for name in ("input_ids", "attention_mask")}


@require_torch
@pytest.mark.cpu_only
class OneDeviceTest(unittest.TestCase):
    @parameterized.expand(product(MODELS, PADDINGS))
    def test_logits(self, name, padding):
        assert_recorded_logits(reference_model(name), name, padding)


@require_torch_multi_gpu
class PlacedTest(unittest.TestCase):
    @parameterized.expand(product(FAMILIES, ["split", "cut", "offloaded", "disk"]))
    def test_logits(self, name, placement):
        assert_recorded_logits(placed(reference_model(name), placement), name, "padded")

    @parameterized.expand(costly_matrix(FAMILIES, ["split", "offloaded"]))
    def test_half_precision(self, name, placement):
        """The router casts its own weights to float32, wherever they lie."""
        model = reference_model(name)
        expected = generate(reloaded(model, device_map={"": 0}, dtype=torch.float16), prompts(), **OPTIONS)
        half = reloaded(model, device_map=placement_map(model, placement), dtype=torch.float16)
        assert_same_output(generate(half, prompts(), **OPTIONS), expected)

    @parameterized.expand(FAMILIES)
    @require_bitsandbytes
    def test_8_bits(self, name):
        model = reference_model(name)
        config = BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=["lm_head", "classifier"])
        quantized = reloaded(model, device_map=placement_map(model, "split"), quantization_config=config)
        assert_recorded_logits(quantized, name, "padded", tolerance=0.05)

    @parameterized.expand(costly_matrix(FAMILIES, ["draft", "replay", "both"]))
    def test_fast_paths(self, name, fast_path):
        model = reference_model(name)
        expected = generate(placed(model, "cuda:0"), on("cuda:0", prompts()), **OPTIONS)
        options = {"use_cuda_graph": fast_path != "draft"}
        if fast_path != "replay":
            options |= {"assistant_model": blurred(model, 0.05).to("cuda:1"), "assistant_confidence_threshold": 0}
        assert_same_output(generate(placed(model, "split"), on("cuda:0", prompts()), **OPTIONS, **options), expected)
