import unittest

import torch

from transformers import SwitchTransformersConfig, SwitchTransformersSparseMLP
from transformers.testing_utils import require_torch


@require_torch
class SwitchTransformersOverflowTest(unittest.TestCase):
    def test_token_over_capacity_keeps_its_scaled_state(self):
        torch.manual_seed(0)
        config = SwitchTransformersConfig(d_model=16, d_ff=32, num_experts=4, expert_capacity=2)
        mlp = SwitchTransformersSparseMLP(config).eval()
        token = torch.randn(16)
        probability, index = mlp.router.classifier(token).softmax(-1).max(-1)
        routed = mlp.experts[f"expert_{index}"](token)

        output = mlp(token.repeat(1, 3, 1))
        torch.testing.assert_close(output[0], probability * torch.stack([routed, routed, token]))
