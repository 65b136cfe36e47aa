import unittest

import torch

from transformers import GitConfig, GitForCausalLM, set_seed
from transformers.testing_utils import require_torch


@require_torch
class GitPaddedTextTest(unittest.TestCase):
    def test_a_step_with_a_cache_ignores_the_padding(self):
        set_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        vision = sizes | {"image_size": 8, "patch_size": 4}
        model = GitForCausalLM(GitConfig(vision_config=vision, vocab_size=64, initializer_range=0.5, **sizes)).eval()
        options = {"max_new_tokens": 3, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}

        padded = torch.tensor([[0, 0, 5, 6, 7]])
        logits = model.generate(input_ids=padded, attention_mask=(padded != 0).long(), **options).logits
        expected = model.generate(input_ids=padded[:, 2:], **options).logits
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
