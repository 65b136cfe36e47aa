import unittest

import torch

from transformers import LlamaConfig, LlamaForCausalLM, RwkvConfig, RwkvForCausalLM, set_seed
from transformers.generation import EtaLogitsWarper, MinLengthLogitsProcessor, WatermarkLogitsProcessor
from transformers.testing_utils import require_torch, require_torch_gpu


@require_torch_gpu
class LogitsProcessorDeviceTest(unittest.TestCase):
    def test_assistant_on_cpu_with_min_new_tokens(self):
        set_seed(0)
        config = LlamaConfig(
            vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
        )
        model, assistant = LlamaForCausalLM(config).to("cuda:0"), LlamaForCausalLM(config)
        input_ids = torch.tensor([[5, 6, 7]], device="cuda:0")

        expected = model.generate(input_ids, min_new_tokens=6, max_new_tokens=6)
        output = model.generate(input_ids, min_new_tokens=6, max_new_tokens=6, assistant_model=assistant)
        torch.testing.assert_close(output, expected)

    def test_processors_follow_the_scores(self):
        input_ids, scores = torch.tensor([[5, 6, 7]]), torch.randn(1, 64)
        for processor in (MinLengthLogitsProcessor(8, 2), EtaLogitsWarper(0.02), WatermarkLogitsProcessor(64, "cpu")):
            expected = processor(input_ids, scores).to("cuda:0")
            torch.testing.assert_close(processor(input_ids.to("cuda:0"), scores.to("cuda:0")), expected)


@require_torch
class GuidanceWithoutCacheTest(unittest.TestCase):
    def test_negative_branch_keeps_its_history(self):
        set_seed(0)
        model = RwkvForCausalLM(RwkvConfig(vocab_size=64, hidden_size=16, num_hidden_layers=2)).eval()
        prompt, negative = torch.tensor([[5, 6, 7, 8]]), torch.tensor([[9, 10, 11]])
        options = {"max_new_tokens": 4, "eos_token_id": None, "return_dict_in_generate": True, "output_scores": True}

        output = model.generate(prompt, negative_prompt_ids=negative, guidance_scale=3.0, **options)

        texts = [torch.cat([start, output.sequences[:, 4:-1]], dim=1) for start in (prompt, negative)]
        guided, unguided = (model(text).logits[:, -1].log_softmax(-1) for text in texts)
        torch.testing.assert_close(output.scores[-1], 3 * (guided - unguided) + unguided, rtol=1e-4, atol=1e-4)
