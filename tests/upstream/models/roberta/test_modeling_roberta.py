import unittest

import torch

from transformers import RobertaConfig, RobertaForCausalLM, set_seed
from transformers.testing_utils import require_torch


@require_torch
class RobertaGeneratedPositionsTest(unittest.TestCase):
    def test_generate_gives_the_logits_of_forward(self):
        set_seed(0)
        sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = RobertaForCausalLM(RobertaConfig(**sizes, is_decoder=True)).eval()
        options = {"max_new_tokens": 3, "suppress_tokens": [1, 2], "return_dict_in_generate": True}

        output = model.generate(torch.tensor([[5, 6, 7]]), output_logits=True, **options)
        expected = model(output.sequences[:, :-1]).logits[:, -3:]
        torch.testing.assert_close(torch.stack(output.logits, dim=1), expected)

    def test_the_default_length_ends_with_the_positions(self):
        sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = RobertaForCausalLM(RobertaConfig(**sizes, max_position_embeddings=12, is_decoder=True)).eval()

        self.assertEqual(model.generate(torch.tensor([[5, 6, 7]]), suppress_tokens=[1, 2]).shape, (1, 10))
