import functools
import unittest

import pytest
import torch
from parameterized import parameterized

from transformers import BitsAndBytesConfig, NllbMoeForConditionalGeneration
from transformers.testing_utils import require_bitsandbytes, require_torch, require_torch_multi_gpu, slow

from ...placement_utils import (
    assert_same_tokens,
    auto_memory,
    generate,
    load_fixture,
    loss_and_gradients,
    on,
    scratch_folder,
    tiny_inputs,
    tiny_model,
)


MAPS = load_fixture("nllb_moe_device_maps.json")
FEW = 4
OPTIONS = {"forced_bos_token_id": 7, "max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}


@functools.cache
def checkpoint(num_experts):
    """NLLB-MoE-54B's layers at a tiny width. Without dropout, as each GPU would draw its own."""
    dropouts = dict.fromkeys(["dropout", "attention_dropout", "moe_token_dropout"], 0.0)
    layerdrops = dict.fromkeys(["encoder_layerdrop", "decoder_layerdrop"], 0.0)
    sizes = {"encoder_layers": 24, "decoder_layers": 24, "num_experts": num_experts, "init_std": 0.2}
    model, folder = tiny_model("nllb_moe", **sizes, **dropouts, **layerdrops), scratch_folder()
    model.save_pretrained(folder)
    return model, folder


def load(device_map, num_experts=FEW, **kwargs):
    folder = checkpoint(num_experts)[1]
    return NllbMoeForConditionalGeneration.from_pretrained(folder, device_map=device_map, **kwargs)


@functools.cache
def on_one_gpu():
    return load({"": 0})


@functools.cache
def output_of(reference):
    return generate(reference, on("cuda:0", tiny_inputs(reference, batch_size=2)), **OPTIONS)


def with_few_experts(device_map):
    """Keeps the first expert and the last ones, which the map puts apart. With all 128, a load takes long."""
    kept = {f"expert_{old}": f"expert_{new}" for new, old in enumerate([0, *range(129 - FEW, 128)])}
    entries = ((*name.rpartition("."), device) for name, device in device_map.items())
    return {
        parent + dot + kept.get(leaf, leaf): device
        for parent, dot, leaf, device in entries
        if leaf in kept or not leaf.startswith("expert_")
    }


@require_torch
class NllbMoeModelTest(unittest.TestCase):
    def test_no_split_modules(self):
        model = tiny_model("nllb_moe")
        layers = {type(layer).__name__ for layer in [*model.model.encoder.layers, *model.model.decoder.layers]}
        self.assertEqual(model._no_split_modules, {"NllbMoeEncoderLayer", "NllbMoeDecoderLayer"})
        self.assertEqual(model._no_split_modules, layers)


@require_torch_multi_gpu
class NllbMoeDeviceMapTest(unittest.TestCase):
    def setUp(self):
        self.inputs = tiny_inputs(checkpoint(FEW)[0], batch_size=2)

    def users_map(self, name):
        if max(MAPS[name].values()) >= torch.cuda.device_count():
            self.skipTest(f"the map {name} needs more GPUs")
        return MAPS[name]

    def assert_generates_like(self, split, reference):
        expected = output_of(reference)
        for device in ("cpu", "cuda:0", "cuda:1"):
            output = generate(split, on(device, self.inputs), **OPTIONS)
            assert_same_tokens(output.sequences, expected.sequences.to(device))
            torch.testing.assert_close(output.logits, expected.logits, check_device=False)

    def test_auto(self):
        gpus = min(4, torch.cuda.device_count())
        split = load("auto", max_memory=auto_memory(checkpoint(FEW)[0], gpus))
        self.assertGreaterEqual(len(set(split.hf_device_map.values())), min(3, gpus))
        self.assert_generates_like(split, on_one_gpu())

    @parameterized.expand(MAPS)
    def test_generation_and_a_fine_tuning_step(self, name):
        split, reference = load(with_few_experts(self.users_map(name))), on_one_gpu()
        self.assertIs(split.lm_head.weight, split.model.decoder.embed_tokens.weight)
        self.assert_generates_like(split, reference)

        batch = self.inputs | {"labels": torch.tensor([[5, 6, 7, 2], [8, 9, 2, -100]]), "output_router_logits": True}
        actual = loss_and_gradients(split.train(), batch)
        expected = loss_and_gradients(reference.train(), on("cuda:0", batch))
        reference.eval()
        torch.testing.assert_close(actual, expected)

    @slow
    @pytest.mark.long
    def test_all_128_experts(self):
        split = load(self.users_map("experts_split"), num_experts=128)
        self.assert_generates_like(split, checkpoint(128)[0].to("cuda:0"))

    def test_float16(self):
        split = load(with_few_experts(self.users_map("experts_split")), dtype=torch.float16)
        self.assert_generates_like(split, load({"": 0}, dtype=torch.float16))

    @require_bitsandbytes
    def test_8_bit(self):
        options = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "dtype": torch.float16}
        self.assert_generates_like(
            load(with_few_experts(self.users_map("experts_split")), **options), load({"": 0}, **options)
        )
