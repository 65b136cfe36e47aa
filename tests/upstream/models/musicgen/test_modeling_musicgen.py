import unittest

import torch

from transformers import MusicgenDecoderConfig, MusicgenForCausalLM
from transformers.testing_utils import require_torch


@require_torch
class MusicgenAssistedDecodingTest(unittest.TestCase):
    def test_error_names_assisted_decoding(self):
        config = MusicgenDecoderConfig(
            hidden_size=16, ffn_dim=16, num_hidden_layers=1, num_attention_heads=2, num_codebooks=1
        )
        model = MusicgenForCausalLM(config)

        with self.assertRaisesRegex(ValueError, "assisted decoding"):
            model.generate(
                torch.tensor([[5]]), max_new_tokens=3, decoder_start_token_id=2048, prompt_lookup_num_tokens=2
            )


@require_torch
class MusicgenAssistantModelTest(unittest.TestCase):
    def test_error_does_not_blame_a_typo(self):
        config = MusicgenDecoderConfig(
            hidden_size=16, ffn_dim=16, num_hidden_layers=1, num_attention_heads=2, num_codebooks=1
        )
        model = MusicgenForCausalLM(config)

        with self.assertRaisesRegex(ValueError, "does not support assisted decoding"):
            model.generate(torch.tensor([[5]]), max_new_tokens=3, decoder_start_token_id=2048, assistant_model=model)
