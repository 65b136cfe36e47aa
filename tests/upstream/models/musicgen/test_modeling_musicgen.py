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


@require_torch
class MusicgenDecoderPromptTest(unittest.TestCase):
    def test_a_prompt_gives_the_logits_that_it_gives_without_a_cache(self):
        torch.manual_seed(0)
        sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "ffn_dim": 16}
        config = MusicgenDecoderConfig(**sizes, num_codebooks=2, pad_token_id=64, bos_token_id=64)
        model = MusicgenForCausalLM(config).eval()
        model.generation_config.update(pad_token_id=64, decoder_start_token_id=64, num_return_sequences=1)
        prompt = torch.arange(5, 17).view(2, 6)
        options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}

        logits = model.generate(prompt, **options).logits
        torch.testing.assert_close(logits, model.generate(prompt, use_cache=False, **options).logits)
