import unittest

import torch

from transformers import MoonshineStreamingConfig, MoonshineStreamingForConditionalGeneration, set_seed
from transformers.testing_utils import require_torch


@require_torch
class MoonshineStreamingEncoderStatesTest(unittest.TestCase):
    @torch.no_grad()
    def test_a_second_pass_gives_the_same_logits(self):
        set_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
        config = MoonshineStreamingConfig(vocab_size=64, encoder_config=sizes | {"sliding_windows": [[4, 4]]}, **sizes)
        model = MoonshineStreamingForConditionalGeneration(config).eval()
        encoder_outputs = model.get_encoder()(torch.randn(1, 3200))
        inputs = {"encoder_outputs": encoder_outputs, "decoder_input_ids": torch.tensor([[5, 6, 7]])}

        first = model(**inputs).logits
        torch.testing.assert_close(model(**inputs).logits, first)
