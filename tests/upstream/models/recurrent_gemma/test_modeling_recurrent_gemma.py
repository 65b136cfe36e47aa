import unittest

import torch

from transformers import DynamicCache, RecurrentGemmaConfig, RecurrentGemmaForCausalLM, set_seed
from transformers.testing_utils import require_torch


@require_torch
class RecurrentGemmaCacheTest(unittest.TestCase):
    def test_cache_continues_after_another_text(self):
        set_seed(0)
        config = RecurrentGemmaConfig(
            vocab_size=64,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=3,
            num_attention_heads=2,
            w_init_variance_scale=4.0,
            eos_token_id=None,
        )
        model = RecurrentGemmaForCausalLM(config).eval()
        input_ids, cache = torch.arange(5, 25).view(2, 10), DynamicCache(config=config)

        with torch.no_grad():
            model(input_ids[:, :5], cache=cache)
            expected = model(input_ids).logits[:, 5:]
            turns = [model(turn, cache=cache).logits for turn in input_ids[:, 5:].split(4, dim=1)]
        torch.testing.assert_close(torch.cat(turns, dim=1), expected, rtol=1e-4, atol=1e-4)

    def test_beams_equal_those_without_a_cache(self):
        set_seed(0)
        config = RecurrentGemmaConfig(
            vocab_size=64,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=3,
            num_attention_heads=2,
            w_init_variance_scale=4.0,
            eos_token_id=None,
        )
        model = RecurrentGemmaForCausalLM(config).eval()
        options = {
            "max_new_tokens": 6,
            "num_beams": 3,
            "num_return_sequences": 3,
            "output_scores": True,
            "return_dict_in_generate": True,
        }

        output = model.generate(torch.tensor([[5, 6, 7]]), **options)
        expected = model.generate(torch.tensor([[5, 6, 7]]), use_cache=False, **options)
        torch.testing.assert_close(output.scores, expected.scores, rtol=1e-4, atol=1e-4)
