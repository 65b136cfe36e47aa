import unittest
from itertools import product

import torch
from parameterized import parameterized

from transformers import pipeline
from transformers.testing_utils import require_torch_multi_gpu

from ..placement_utils import placed, tiny_model, tiny_tokenizer


def complete(model, **kwargs):
    pipe = pipeline("text-generation", model=model, tokenizer=tiny_tokenizer(), **kwargs)
    return pipe("the cat sat", do_sample=False, max_new_tokens=8)


@require_torch_multi_gpu
class PipelinePlacementTest(unittest.TestCase):
    @parameterized.expand(product(["cuda:1", "split", "offloaded", "disk"], [None, "cpu", "cuda:1"]))
    def test_any_placement(self, target, draft):
        model = tiny_model("llama")
        drafting = {"assistant_model": placed(tiny_model("llama", vocab_size=72), draft)} if draft else {}
        self.assertEqual(complete(placed(model, target), **drafting), complete(model, device="cpu"))

    @parameterized.expand([("cuda:1", None, "cuda:1"), ("cpu", None, "cuda:0"), ("cuda:1", 0, "cuda:0")])
    def test_where_the_model_ends_up(self, placement, device, expected):
        model = placed(tiny_model("llama"), placement)
        complete(model, device=device)
        self.assertEqual(model.device, torch.device(expected))
