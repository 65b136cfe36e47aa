import unittest

import torch

from transformers import set_seed
from transformers.models.kosmos2.configuration_kosmos2 import Kosmos2TextConfig
from transformers.models.kosmos2.modeling_kosmos2 import Kosmos2TextForCausalLM
from transformers.testing_utils import require_torch


@require_torch
class Kosmos2LeftPaddingTest(unittest.TestCase):
    def test_padding_takes_no_positions(self):
        set_seed(0)
        config = Kosmos2TextConfig(vocab_size=64, embed_dim=16, ffn_dim=16, layers=2, attention_heads=2, init_std=0.5)
        model = Kosmos2TextForCausalLM(config).eval()
        options = {"max_new_tokens": 3, "suppress_tokens": [1, 2], "return_dict_in_generate": True}

        padded = torch.tensor([[1, 1, 5, 6, 7]])
        output = model.generate(padded, attention_mask=(padded != 1).long(), output_logits=True, **options)
        expected = model(output.sequences[:, 2:-1]).logits[:, -3:]
        torch.testing.assert_close(torch.stack(output.logits, dim=1), expected, rtol=1e-4, atol=1e-4)
