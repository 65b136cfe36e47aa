import tempfile
import unittest
from unittest import mock

import torch
from torch import nn

from transformers import (
    BertConfig,
    BertLMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaModel,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.integrations.accelerate import expand_device_map, get_balanced_memory, infer_auto_device_map
from transformers.testing_utils import require_accelerate, require_torch, require_torch_gpu, require_torch_multi_gpu


@require_accelerate
@require_torch_multi_gpu
class TiedBiasDeviceMapTest(unittest.TestCase):
    def test_tied_bias_that_is_listed_alone(self):
        model = BertLMHeadModel(
            BertConfig(
                vocab_size=64,
                hidden_size=16,
                intermediate_size=32,
                num_hidden_layers=2,
                num_attention_heads=2,
                is_decoder=True,
                max_position_embeddings=16,
            )
        )
        names = ["cls.predictions.bias", "cls.predictions.decoder.bias"]

        for size in range(11_000, 33_000, 1_000):
            device_map = infer_auto_device_map(model, {0: size, 1: 2**20}, model._no_split_modules)
            self.assertLessEqual(set(expand_device_map(device_map, names).values()), {0, 1})


@require_accelerate
@require_torch_multi_gpu
class UnmatchedNoSplitClassTest(unittest.TestCase):
    def test_list_that_matches_no_module(self):
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
            )
        )

        memory = get_balanced_memory(model, {0: 2**20, 1: 2**20}, no_split_module_classes=["OtherLayer"])
        self.assertEqual(memory, get_balanced_memory(model, {0: 2**20, 1: 2**20}))


@require_accelerate
@require_torch_multi_gpu
class BalancedLowZeroTest(unittest.TestCase):
    def test_gpus_that_do_not_start_at_zero(self):
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
            )
        )

        memory = get_balanced_memory(model, {2: 2**20, 3: 2**20}, low_zero=True)
        self.assertEqual(memory, {2: 0, 3: 2**20})


@require_accelerate
@require_torch_multi_gpu
class TiedWeightsStayTogetherTest(unittest.TestCase):
    def test_module_with_two_ties(self):
        class Model(PreTrainedModel):
            _tied_weights_keys = {"both.0.weight": "first.weight", "both.1.weight": "second.weight"}

            def __init__(self, config):
                super().__init__(config)
                self.first, self.between, self.second = (nn.Linear(8, 8) for _ in range(3))
                self.both = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
                self.post_init()

        model = Model(PreTrainedConfig(tie_word_embeddings=True))
        for size in range(200, 1600, 100):
            places = expand_device_map(infer_auto_device_map(model, {0: size, 1: 2**20}), list(model.state_dict()))
            for target, source in Model._tied_weights_keys.items():
                self.assertEqual(places[target], places[source])

    def test_module_whose_name_ends_another(self):
        class Model(PreTrainedModel):
            _tied_weights_keys = {"language_model.weight": "model.weight"}

            def __init__(self, config):
                super().__init__(config)
                self.model, self.between, self.language_model = (nn.Linear(8, 8) for _ in range(3))
                self.post_init()

        model = Model(PreTrainedConfig(tie_word_embeddings=True))
        for size in range(200, 1200, 100):
            places = expand_device_map(infer_auto_device_map(model, {0: size, 1: 2**20}), list(model.state_dict()))
            self.assertEqual(places["language_model.weight"], places["model.weight"])


@require_torch
class NestedNoSplitModulesTest(unittest.TestCase):
    def test_model_inside_a_plain_module(self):
        class Model(PreTrainedModel):
            def __init__(self, config):
                super().__init__(config)
                self.projector = nn.Sequential(LlamaModel(config))
                self.post_init()

        config = LlamaConfig(
            vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
        )
        self.assertIn("LlamaDecoderLayer", Model(config)._no_split_modules)


@require_accelerate
@require_torch_gpu
class WarmupOnASmallGpuTest(unittest.TestCase):
    def test_gpu_of_one_gib(self):
        config = LlamaConfig(
            vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
        )
        saved = LlamaForCausalLM(config)
        with tempfile.TemporaryDirectory() as folder:
            saved.save_pretrained(folder)
            with mock.patch("torch.cuda.mem_get_info", return_value=(2**30, 2**30)):
                loaded = LlamaForCausalLM.from_pretrained(folder, device_map=0)
        torch.testing.assert_close(loaded.lm_head.weight, saved.lm_head.weight.to(0))
