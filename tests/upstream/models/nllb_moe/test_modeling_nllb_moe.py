import unittest

import torch
from parameterized import parameterized

from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    NllbMoeConfig,
    NllbMoeForConditionalGeneration,
    NllbMoeSparseMLP,
    NllbMoeTop2Router,
    StaticCache,
)
from transformers.testing_utils import require_torch


@require_torch
class NllbMoeRoutingTest(unittest.TestCase):
    def test_each_token_gets_its_two_best_experts(self):
        torch.manual_seed(0)
        mlp = NllbMoeSparseMLP(NllbMoeConfig(d_model=16, num_experts=8, moe_token_dropout=0.0), ffn_dim=32).eval()
        tokens = torch.randn(12, 16)

        expected = torch.zeros_like(tokens)
        for position, token in enumerate(tokens):
            best = mlp.router.classifier(token).topk(2)
            for weight, index in zip(best.values.softmax(-1), best.indices):
                expected[position] += weight * mlp.experts[f"expert_{index}"](token)

        torch.testing.assert_close(mlp(tokens[None])[0], expected)


@require_torch
class NllbMoeCachedPaddingTest(unittest.TestCase):
    def test_static_cache_gives_the_logits_of_one_pass(self):
        torch.manual_seed(0)
        sizes = {"vocab_size": 64, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_experts": 2}
        model = NllbMoeForConditionalGeneration(NllbMoeConfig(**sizes, decoder_sparse_step=1)).eval()
        ids = torch.tensor([[5, 6, 7, 8], [9, 10, 11, 12]])
        cache = EncoderDecoderCache(StaticCache(model.config, max_cache_len=8), DynamicCache())

        with torch.no_grad():
            expected = model(ids, decoder_input_ids=ids).logits
            logits = model(ids, decoder_input_ids=ids, cache=cache).logits
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)

    @parameterized.expand([(1,), (2,)])
    def test_padded_batch_gives_the_logits_of_one_pass(self, new_tokens):
        torch.manual_seed(0)
        sizes = {"vocab_size": 64, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_experts": 2}
        model = NllbMoeForConditionalGeneration(NllbMoeConfig(**sizes, decoder_sparse_step=1)).eval()
        ids = torch.arange(5, 21).view(4, 4)
        mask = torch.ones_like(ids)
        mask[-1, :2] = 0
        earlier, new = ids[:, :-new_tokens], ids[:, -new_tokens:]

        with torch.no_grad():
            expected = model(ids, decoder_input_ids=ids, decoder_attention_mask=mask).logits[:, -new_tokens:]
            cache = model(ids, decoder_input_ids=earlier, decoder_attention_mask=mask[:, :-new_tokens]).cache
            logits = model(ids, decoder_input_ids=new, decoder_attention_mask=mask, cache=cache).logits
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


@require_torch
class NllbMoeBooleanMaskTest(unittest.TestCase):
    def test_only_attended_tokens_are_routed(self):
        router = NllbMoeTop2Router(NllbMoeConfig(d_model=16, num_experts=4)).eval()
        is_token = torch.tensor([[True, True, True], [True, True, False]])
        boolean = is_token[:, None, None, :].expand(2, 1, 3, 3)
        additive = torch.where(boolean, 0.0, torch.finfo(torch.float32).min)

        for mask in (additive, boolean):
            _, weights, _ = router(torch.randn(6, 16), mask)
            self.assertEqual(weights.any(dim=-1).tolist(), is_token.flatten().tolist())


@require_torch
class NllbMoeCapacityTest(unittest.TestCase):
    def test_evaluation_does_not_change_training(self):
        torch.manual_seed(0)
        router = NllbMoeTop2Router(NllbMoeConfig(d_model=16, num_experts=4, expert_capacity=64))
        tokens = torch.randn(12, 16)

        router.eval()(tokens[:1])
        _, weights, _ = router.train()(tokens)
        self.assertEqual(weights.count_nonzero(dim=-1).tolist(), [2] * 12)

    def test_default_capacity_follows_the_batch(self):
        torch.manual_seed(0)
        router = NllbMoeTop2Router(NllbMoeConfig(d_model=16, num_experts=4)).train()
        router.expert_capacity = None
        tokens = torch.randn(1, 16).expand(12, 16)

        router(tokens[:1])
        _, weights, _ = router(tokens)
        self.assertEqual(weights.count_nonzero(dim=0).max(), 2 * 12 // 4)
