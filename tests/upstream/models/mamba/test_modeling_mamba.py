import unittest

import torch

from transformers import MambaConfig, MambaForCausalLM, set_seed
from transformers.testing_utils import require_torch


@require_torch
class MambaContinuedCacheTest(unittest.TestCase):
    def test_several_tokens_after_a_filled_cache(self):
        set_seed(0)
        config = MambaConfig(vocab_size=64, hidden_size=16, state_size=4, num_hidden_layers=2, initializer_range=0.5)
        model, input_ids = MambaForCausalLM(config).eval(), torch.arange(5, 13)[None]

        with torch.no_grad():
            cache = model(input_ids[:, :5], use_cache=True).cache
            logits = model(input_ids[:, 5:], cache=cache, use_cache=True).logits
            torch.testing.assert_close(logits, model(input_ids).logits[:, 5:], rtol=1e-4, atol=1e-4)

    def test_gradients_equal_those_of_one_pass(self):
        set_seed(0)
        config = MambaConfig(vocab_size=64, hidden_size=16, state_size=4, num_hidden_layers=2, initializer_range=0.5)
        model, input_ids = MambaForCausalLM(config), torch.arange(5, 13)[None]
        weights = list(model.parameters())
        expected = torch.autograd.grad(model(input_ids).logits[:, 5:].square().mean(), weights)

        cache = model(input_ids[:, :5], use_cache=True).cache
        logits = model(input_ids[:, 5:], cache=cache, use_cache=True).logits
        torch.testing.assert_close(
            torch.autograd.grad(logits.square().mean(), weights), expected, rtol=1e-3, atol=1e-4
        )


@require_torch
class MambaPaddedContinuationTest(unittest.TestCase):
    def test_mask_of_the_whole_text(self):
        set_seed(0)
        config = MambaConfig(vocab_size=64, hidden_size=16, state_size=4, num_hidden_layers=2, initializer_range=0.5)
        model, input_ids = MambaForCausalLM(config).eval(), torch.arange(5, 21).view(2, 8)
        mask = torch.tensor([[1, 1, 1, 1, 1, 0, 1, 1], [0, 0, 1, 1, 1, 1, 1, 1]])

        with torch.no_grad():
            cache = model(input_ids[:, :5], attention_mask=mask[:, :5], use_cache=True).cache
            logits = model(input_ids[:, 5:], attention_mask=mask, cache=cache, use_cache=True).logits
            expected = model(input_ids, attention_mask=mask).logits[:, 5:]
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
