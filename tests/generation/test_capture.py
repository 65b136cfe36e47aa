"""A step of these models with a static cache does not wait for the GPU, so a CUDA graph can hold it."""

import unittest

import torch

from transformers import DynamicCache, EncoderDecoderCache, StaticCache
from transformers.testing_utils import require_torch_gpu

from ..placement_utils import SEQ2SEQ, build


@require_torch_gpu
class CaptureTest(unittest.TestCase):
    @torch.no_grad()
    def assert_replays(self, model):
        model, ids = model.to("cuda:0"), torch.tensor([[5, 6, 7, 8], [9, 10, 11, 12]], device="cuda:0")
        cache, prefix, inputs = StaticCache(model.config, max_cache_len=8), "", {}
        if model.config.is_encoder_decoder:
            cache, prefix = EncoderDecoderCache(cache, DynamicCache()), "decoder_"
            inputs["encoder_outputs"] = model.get_encoder()(ids)
        expected = model(**inputs, **{f"{prefix}input_ids": ids}).logits[:, 3:]

        inputs |= {"cache": cache, f"{prefix}attention_mask": ids.new_ones(2, 8)}
        model(**inputs, **{f"{prefix}input_ids": ids[:, :3]})
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = model(**inputs, **{f"{prefix}input_ids": ids[:, 3:].contiguous()}).logits
        graph.replay()
        torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-3)

    def test_sinusoidal_positions(self):
        self.assert_replays(build("M2M100ForConditionalGeneration", **SEQ2SEQ))
