"""The faults that the safety net cannot reach, one model for each."""

import unittest

import torch
from parameterized import parameterized

from transformers.cache_utils import LinearAttentionLayer
from transformers.testing_utils import require_torch, require_torch_gpu, require_torch_multi_gpu

from ..placement_utils import (
    DECODER,
    SEQ2SEQ,
    VISION,
    assert_same_tokens,
    build,
    generate,
    placed,
    reloaded,
    tiny_inputs,
)


@require_torch
class NoSplitModulesTest(unittest.TestCase):
    @parameterized.expand([("BioGptForCausalLM", DECODER), ("PegasusForConditionalGeneration", SEQ2SEQ)])
    def test_every_layer_is_listed(self, class_name, settings):
        model = build(class_name, **settings)
        lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
        self.assertEqual({type(layer).__name__ for layers in lists for layer in layers}, model._no_split_modules)


class ModelFixesTest(unittest.TestCase):
    @require_torch_gpu
    def test_an_own_generate_takes_inputs_from_the_cpu(self):
        text = DECODER | {"sep_token_id": 2, "encoder_hidden_size": 16}
        model = build(
            "BlipForConditionalGeneration", text_config=text, vision_config=VISION | {"image_size": 8, "patch_size": 4}
        )
        inputs = {"pixel_values": torch.randn(1, 3, 8, 8), "max_new_tokens": 4}
        assert_same_tokens(generate(placed(model, "cuda:0"), inputs), generate(model, inputs))

    @require_torch_multi_gpu
    def test_a_module_that_is_told_a_device(self):
        sizes = {"num_decoder_layers": 1, "num_decoder_attention_heads": 2, "decoder_ffn_dim": 16, "hidden_size": 16}
        model = build("ProphetNetForCausalLM", vocab_size=64, **sizes)
        split = reloaded(model, device_map={"": 0, "prophetnet.decoder.position_embeddings": 1})
        inputs = tiny_inputs(model)
        torch.testing.assert_close(split(**inputs).logits, model(**inputs).logits)

    @require_torch_multi_gpu
    def test_a_hook_on_an_activation_stays_with_its_model(self):
        first, second = (
            build("XLMWithLMHeadModel", vocab_size=64, emb_dim=16, n_layers=1, n_heads=2) for _ in range(2)
        )
        inputs = tiny_inputs(first)
        expected = second(**inputs).logits
        reloaded(first, device_map={"": 0, "transformer.ffns.0.act": 1})
        torch.testing.assert_close(second(**inputs).logits, expected)

    @require_torch_multi_gpu
    def test_states_of_one_layer_on_two_devices(self):
        layer, states = LinearAttentionLayer(), torch.arange(2.0).view(2, 1, 1)
        layer.update_conv_state(states.to("cuda:0"))
        layer.update_recurrent_state(states.to("cuda:1"))
        layer.reorder_cache(torch.tensor([1, 0]))
        torch.testing.assert_close(layer.recurrent_states[0], states.flip(0).to("cuda:1"))
