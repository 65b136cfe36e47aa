import unittest
from unittest import mock

import torch

from transformers.testing_utils import require_torch_gpu

from ..placement_utils import on, tiny_inputs, tiny_model


@require_torch_gpu
class UnpaddedBatchTest(unittest.TestCase):
    def test_keys_are_repeated_as_for_a_padded_one(self):
        """In float32, no fused kernel takes fewer key heads than query heads."""
        model = tiny_model("llama", num_key_value_heads=1, num_hidden_layers=1).to(0)
        padded = on(0, tiny_inputs(model, batch_size=2))
        attention = torch.nn.functional.scaled_dot_product_attention

        with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=attention) as spy:
            model(**padded)
            model(padded["input_ids"])

        key_heads = [call.args[1].shape[1] for call in spy.call_args_list]
        self.assertEqual(key_heads, [2, 2])
