"""What "auto" does with the tiny models of upstream's tests, and that `hf_device_map` is true for any map."""

import copy
import unittest

import torch
from accelerate import dispatch_model
from parameterized import parameterized

from transformers.placement.offload.disk import is_on_disk
from transformers.testing_utils import require_torch_multi_gpu

from ..placement_utils import assert_same_tokens, build, generate, reloaded, scratch_folder, tiny_inputs, tiny_model
from ..upstream import test_modeling_common as upstream


BERT = upstream.AutomaticDeviceMapTest.bert
IDS = {"input_ids": torch.arange(5, 13)[None]}
SEQ2SEQ_IDS = IDS | {"decoder_input_ids": IDS["input_ids"]}
CTRL = {"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 4, "dff": 37, "n_positions": 512}
CPM_ANT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "dim_ff": 37}
CPM_ANT |= {"position_bias_num_buckets": 32, "prompt_types": 8, "prompt_length": 8, "segment_types": 8}
LED = {"vocab_size": 99, "d_model": 16, "attention_window": 4, "encoder_layers": 2, "decoder_layers": 2}
LED |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 4, "decoder_ffn_dim": 4}
REFORMER = {"vocab_size": 32, "hidden_size": 64, "num_attention_heads": 2, "feed_forward_size": 32}
REFORMER |= {"axial_pos_shape": (4, 8), "axial_pos_embds_dim": (16, 48), "attn_layers": ["lsh"], "hash_seed": 0}
UDOP = {"vocab_size": 99, "d_model": 32, "d_ff": 37, "d_kv": 8, "num_layers": 2, "num_heads": 4}


@require_torch_multi_gpu
class TinyModelTest(unittest.TestCase):
    check = upstream.AutomaticDeviceMapTest.check

    @parameterized.expand(
        [
            ("CpmAntForCausalLM", CPM_ANT, "CpmAntTransformerBlock"),
            ("CTRLLMHeadModel", CTRL, "EncoderLayer"),
            ("ElectraForMaskedLM", BERT, "ElectraLayer"),
            ("RobertaPreLayerNormForMaskedLM", BERT, "RobertaPreLayerNormLayer"),
        ]
    )
    def test_it_is_split_with_its_blocks_whole(self, class_name, settings, block):
        self.assertIn(block, build(class_name, **settings)._no_split_modules)
        self.check(class_name, settings, IDS)

    @parameterized.expand([("LEDModel", LED, SEQ2SEQ_IDS), ("ReformerModel", REFORMER, IDS)])
    def test_one_that_is_nearly_all_one_part_is_split_over_two_gpus(self, class_name, settings, inputs):
        """It cannot be offloaded: GPU 0 has no room to load that part."""
        self.check(class_name, settings, inputs, others=[1])

    def test_udop(self):
        inputs = SEQ2SEQ_IDS | {"bbox": torch.zeros(1, 8, 4)}
        self.check("UdopModel", UDOP, inputs, shares=[0.9])


@require_torch_multi_gpu
class ArithmeticBetweenBlocksTest(unittest.TestCase):
    check = upstream.AutomaticDeviceMapTest.check

    def test_it_is_split_with_its_blocks_whole(self):
        settings = {"vocab_size": 99, "emb_dim": 32, "n_layers": 2, "n_heads": 4}
        self.assertIn("TransformerFFN", build("XLMModel", **settings)._no_split_modules)
        self.check("XLMModel", settings, IDS, others=[1])


@require_torch_multi_gpu
class TrueMapTest(unittest.TestCase):
    def assert_true(self, model):
        for name, weight in model.named_parameters(remove_duplicate=False):
            entry = name
            while entry and entry not in model.hf_device_map:
                entry = entry.rpartition(".")[0]
            place = model.hf_device_map[entry]
            self.assertEqual(weight.device, torch.device("cpu" if place == "disk" else place), name)
            self.assertEqual(is_on_disk(weight), place == "disk", name)

    def loaded_and_moved(self, model, device_map):
        moved = copy.deepcopy(model).set_device_map(device_map, offload_folder=scratch_folder())
        return reloaded(model, device_map=device_map), moved

    @parameterized.expand([(0, 1), (1, 0), (1, "cpu"), ("cpu", 1), (1, "disk"), ("disk", 1)])
    def test_tied_weights_apart(self, embeddings, head):
        device_map = {"": 0, "model.embed_tokens": embeddings, "lm_head": head}
        written = dict(device_map)
        for model in self.loaded_and_moved(tiny_model("llama", tie_word_embeddings=True), device_map):
            self.assert_true(model)
        self.assertEqual(device_map, written)

    def test_a_tied_weight_on_disk_joins_the_one_in_ram(self):
        device_map = {"": 0, "model.embed_tokens": "cpu", "lm_head": "disk"}
        for model in self.loaded_and_moved(tiny_model("llama", tie_word_embeddings=True), device_map):
            self.assertEqual(model.hf_device_map, device_map | {"lm_head": "cpu"})

    @parameterized.expand([({"model": 1, "model.norm": 0},), ({"": 0, "model.norm.weight": "disk"},)])
    def test_a_weight_that_is_left_out_or_named_alone(self, device_map):
        for model in self.loaded_and_moved(tiny_model("llama", tie_word_embeddings=True), device_map):
            self.assert_true(model)

    def test_the_parts_of_a_normalized_weight(self):
        device_map = {"": 0, "encoder.pos_conv_embed.conv.parametrizations.weight.original1": 1}
        for model in self.loaded_and_moved(
            build("Wav2Vec2Model", **upstream.AutomaticDeviceMapTest.speech), device_map
        ):
            self.assert_true(model)

    def test_a_dispatch_by_accelerate(self):
        self.assert_true(dispatch_model(tiny_model("llama", tie_word_embeddings=True), {"model": 0, "lm_head": 1}))

    @parameterized.expand(["model.embed_tokens", "lm_head"])
    def test_a_model_that_its_tie_brings_to_one_gpu_can_still_be_gathered(self, apart):
        reference = tiny_model("llama", tie_word_embeddings=True)
        model, inputs = reloaded(reference, device_map={"": 0, apart: 1}).cpu(), tiny_inputs(reference)
        self.assertFalse(hasattr(model, "hf_device_map"))
        assert_same_tokens(generate(model, inputs, max_new_tokens=3), generate(reference, inputs, max_new_tokens=3))
