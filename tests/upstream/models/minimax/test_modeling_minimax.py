import unittest

import torch

from transformers import MiniMaxConfig, MiniMaxForCausalLM, set_seed
from transformers.testing_utils import require_torch


@require_torch
class MiniMaxBeamSearchTest(unittest.TestCase):
    def test_beams_score_as_without_a_cache(self):
        set_seed(0)
        sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        layer_types = ["linear_attention", "full_attention"]
        config = MiniMaxConfig(**sizes, **heads, layer_types=layer_types, initializer_range=0.5)
        model = MiniMaxForCausalLM(config).eval()
        input_ids = torch.tensor([[5, 6, 7]])
        options = {"num_beams": 3, "max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}

        logits = model.generate(input_ids, **options).logits
        expected = model.generate(input_ids, use_cache=False, **options).logits
        torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-3)
