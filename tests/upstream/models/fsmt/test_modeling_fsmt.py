import unittest

import torch

from transformers import FSMTConfig, FSMTForConditionalGeneration, set_seed
from transformers.testing_utils import require_torch


@require_torch
class FSMTCausalMaskTest(unittest.TestCase):
    @torch.no_grad()
    def test_blocks_of_tokens_with_a_cache(self):
        set_seed(0)
        sizes = {"src_vocab_size": 64, "tgt_vocab_size": 64, "d_model": 16, "encoder_layers": 1, "decoder_layers": 2}
        model = FSMTForConditionalGeneration(FSMTConfig(langs=["en", "de"], init_std=0.5, **sizes)).eval()
        input_ids = torch.tensor([[5, 6, 7]])
        target = torch.tensor([[2, 8, 9, 10, 11]])
        expected = model(input_ids, decoder_input_ids=target, use_cache=False).logits

        first = model(input_ids, decoder_input_ids=target[:, :2], use_cache=True)
        second = model(input_ids, decoder_input_ids=target[:, 2:], cache=first.cache, use_cache=True)
        torch.testing.assert_close(torch.cat([first.logits, second.logits], dim=1), expected, rtol=1e-4, atol=1e-4)
