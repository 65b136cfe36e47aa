import unittest
from unittest.mock import patch

import torch

from transformers import (
    ContinuousBatchingConfig,
    GenerationConfig,
    GPTNeoXConfig,
    GPTNeoXForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
)
from transformers.generation.continuous_batching import ContinuousBatchingManager, continuous_api
from transformers.testing_utils import CaptureLogger, require_torch, require_torch_multi_gpu


@require_torch_multi_gpu
class WarmupDeviceTest(unittest.TestCase):
    def test_cache_is_sized_by_the_models_gpu(self):
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
            )
        ).to("cuda:1")
        config = ContinuousBatchingConfig(num_blocks=8, block_size=16, max_batch_tokens=32, use_cuda_graph=False)
        manager = model.init_continuous_batching(GenerationConfig(eos_token_id=2), continuous_batching_config=config)
        build, current_gpus = ContinuousBatchingManager._get_batch_processor, []

        def spy(manager):
            current_gpus.append(torch.cuda.current_device())
            return build(manager)

        with patch.object(ContinuousBatchingManager, "_get_batch_processor", spy):
            manager.warmup()
        self.assertEqual(current_gpus, [1])


@require_torch
class IgnoredAssistantTest(unittest.TestCase):
    def test_generate_batch_warns(self):
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
            )
        )
        config = ContinuousBatchingConfig(num_blocks=8, block_size=16, max_batch_tokens=32, use_cuda_graph=False)

        with CaptureLogger(continuous_api.logger) as logs:
            model.generate_batch(
                [[5, 6, 7]],
                GenerationConfig(max_new_tokens=2, eos_token_id=2),
                continuous_batching_config=config,
                assistant_early_exit=1,
            )
        self.assertIn("`assistant_early_exit` is ignored", logs.out)


@require_torch
class PagedGPTNeoXTest(unittest.TestCase):
    def test_generate_batch_gives_the_tokens_of_generate(self):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=64, initializer_range=0.5, **sizes)).eval()
        config = ContinuousBatchingConfig(num_blocks=8, block_size=16, max_batch_tokens=32, use_cuda_graph=False)
        generation_config = GenerationConfig(max_new_tokens=6, eos_token_id=2)

        expected = model.generate(torch.tensor([[5, 6, 7]]), generation_config)[0, 3:].tolist()
        outputs = model.generate_batch([[5, 6, 7]], generation_config, continuous_batching_config=config)
        self.assertEqual([output.generated_tokens for output in outputs.values()], [expected])


@require_torch
class EagerModelOfAManagerTest(unittest.TestCase):
    def test_a_forward_stays_causal(self):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=64, attn_implementation="eager", **sizes)).eval()
        input_ids = torch.tensor([[5, 6, 7, 8]])

        expected = model(input_ids).logits
        model.init_continuous_batching(GenerationConfig(eos_token_id=2))
        torch.testing.assert_close(model(input_ids).logits, expected)


@require_torch
class ForwardDuringAStepTest(unittest.TestCase):
    def test_it_stays_causal(self):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).eval()
        config = ContinuousBatchingConfig(num_blocks=8, block_size=16, max_batch_tokens=32, use_cuda_graph=False)
        input_ids = torch.tensor([[5, 6, 7, 8]])
        expected, seen = model(input_ids).logits, []

        def as_another_thread(module, args, kwargs):
            if "write_index" in kwargs:
                seen.append(model(input_ids).logits)

        model.model.layers[0].register_forward_pre_hook(as_another_thread, with_kwargs=True)
        generation_config = GenerationConfig(max_new_tokens=1, eos_token_id=2)
        model.generate_batch([[5, 6, 7]], generation_config, continuous_batching_config=config)
        torch.testing.assert_close(seen, [expected])
