import unittest

import torch

from transformers import ProphetNetConfig, ProphetNetForCausalLM, set_seed
from transformers.testing_utils import require_torch


@require_torch
class ProphetNetPredictStreamTest(unittest.TestCase):
    @torch.no_grad()
    def test_a_whole_pass_equals_single_steps(self):
        set_seed(0)
        sizes = {"hidden_size": 16, "decoder_ffn_dim": 32, "num_decoder_layers": 2, "num_decoder_attention_heads": 2}
        model = ProphetNetForCausalLM(ProphetNetConfig(vocab_size=64, init_std=0.5, **sizes)).eval()
        input_ids = torch.tensor([[5, 6, 7, 8, 9], [10, 11, 12, 13, 14]])

        cache, steps = None, []
        for token in input_ids.split(1, dim=1):
            output = model(token, cache=cache, use_cache=True)
            cache = output.cache
            steps.append(output.logits)

        whole = model(input_ids, use_cache=False).logits
        torch.testing.assert_close(whole, torch.cat(steps, dim=1), rtol=1e-4, atol=1e-4)
