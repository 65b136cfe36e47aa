import unittest

import torch

from transformers import RwkvConfig, RwkvForCausalLM, set_seed
from transformers.testing_utils import require_torch


@require_torch
class RwkvBatchedStepTest(unittest.TestCase):
    def test_one_token_for_each_of_two_rows(self):
        set_seed(0)
        model = RwkvForCausalLM(RwkvConfig(vocab_size=64, hidden_size=16, num_hidden_layers=2)).eval()
        input_ids = torch.arange(5, 15).view(2, 5)

        with torch.no_grad():
            state = model(input_ids[:, :-1], use_cache=True).state
            logits = model(input_ids[:, -1:], state=state).logits
            torch.testing.assert_close(logits, model(input_ids).logits[:, -1:], rtol=1e-4, atol=1e-4)
