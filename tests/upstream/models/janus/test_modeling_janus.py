import unittest

import torch

from transformers import JanusConfig, JanusForConditionalGeneration, LogitsProcessorList, SequenceBiasLogitsProcessor
from transformers.testing_utils import require_torch


@require_torch
class JanusTextProcessorTest(unittest.TestCase):
    def test_text_generation_applies_a_logits_processor(self):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = JanusConfig(
            text_config={"model_type": "llama", "vocab_size": 64, "intermediate_size": 32, **sizes},
            vision_config={"image_size": 8, "patch_size": 4, "projection_dim": 16, **sizes},
            vq_config={
                "num_embeddings": 8,
                "base_channels": 32,
                "latent_channels": 32,
                "channel_multiplier": [1, 1],
                "projection_dim": 16,
                "image_token_embed_dim": 16,
            },
        )
        model = JanusForConditionalGeneration(config).eval()
        processors = LogitsProcessorList([SequenceBiasLogitsProcessor({(9,): 100.0})])

        output = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, logits_processor=processors)
        self.assertEqual(output[0, 3:].tolist(), [9, 9, 9])
