import json
import unittest
from pathlib import Path

import torch
from accelerate import init_empty_weights, load_checkpoint_and_dispatch

from transformers import AutoModelForCausalLM
from transformers.testing_utils import require_torch_multi_gpu

from ...placement_utils import assert_same_tokens, generate, on, scratch_folder, tiny_inputs, tiny_model


@require_torch_multi_gpu
class FalconThroughAccelerateTest(unittest.TestCase):
    def setUp(self):
        self.model = tiny_model("falcon", num_hidden_layers=3, tie_word_embeddings=False)
        self.folder = Path(scratch_folder())
        weights = self.model.state_dict()
        shard_of = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(weights)}
        for shard in set(shard_of.values()):
            torch.save({name: weights[name] for name in weights if shard_of[name] == shard}, self.folder / shard)
        (self.folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))

    def load(self, no_split_class):
        with init_empty_weights():
            empty = AutoModelForCausalLM.from_config(self.model.config).eval()
        return load_checkpoint_and_dispatch(
            empty,
            str(self.folder),
            device_map="auto",
            max_memory={0: 36_000, 1: 100_000},
            no_split_module_classes=[no_split_class],
        )

    def test_a_wrong_class_name_generates_and_warns_once(self):
        inputs = tiny_inputs(self.model, batch_size=2)
        expected = generate(self.model, inputs, max_new_tokens=8)

        with self.assertLogs("transformers", "WARNING") as logs:
            split = self.load("DecoderLayer")
            split.hf_device_map = split.hf_device_map
            for device in ("cpu", "cuda:0", "cuda:1"):
                assert_same_tokens(generate(split, on(device, inputs), max_new_tokens=8), expected.to(device))

        (warning,) = logs.output
        self.assertIn("cuts through transformer.h.1,", warning)
        self.assertIn("no_split_module_classes=['FalconDecoderLayer']", warning)

    def test_the_right_class_name_does_not_warn(self):
        with self.assertNoLogs("transformers", "WARNING"):
            split = self.load("FalconDecoderLayer")
        self.assertEqual(set(split.hf_device_map.values()), {0, 1})
