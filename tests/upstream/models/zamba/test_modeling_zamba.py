import unittest

import torch

from transformers import ZambaConfig, ZambaForCausalLM, set_seed
from transformers.testing_utils import require_torch


@require_torch
class ZambaContinuedCacheTest(unittest.TestCase):
    def test_several_tokens_after_a_filled_cache(self):
        set_seed(0)
        config = ZambaConfig(
            vocab_size=64,
            hidden_size=16,
            intermediate_size=16,
            num_attention_heads=2,
            num_key_value_heads=2,
            initializer_range=0.3,
            num_hidden_layers=5,
            attn_layer_period=1,
            attn_layer_offset=0,
            mamba_dt_rank=4,
        )
        model, input_ids = ZambaForCausalLM(config).eval(), torch.arange(5, 25).view(2, 10)

        with torch.no_grad():
            cache = model(input_ids[:, :4], use_cache=True).cache
            turns = [model(turn, cache=cache, use_cache=True).logits for turn in input_ids[:, 4:].split(3, dim=1)]
            expected = model(input_ids).logits[:, 4:]
        torch.testing.assert_close(torch.cat(turns, dim=1), expected, rtol=1e-3, atol=1e-3)
