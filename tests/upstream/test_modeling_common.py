import tempfile
import unittest

import torch

import transformers
from transformers.integrations.accelerate import compute_module_sizes, expand_device_map
from transformers.testing_utils import require_accelerate, require_torch_multi_gpu


@require_accelerate
@require_torch_multi_gpu
class AutomaticDeviceMapTest(unittest.TestCase):
    """Heads with a tied bias, and convolutions with a normalized weight, at the sizes of their models' testers."""

    bert = {
        "vocab_size": 99,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 37,
        "max_position_embeddings": 512,
        "type_vocab_size": 16,
    }
    speech = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 20,
        "conv_dim": (32, 32, 32),
        "conv_stride": (4, 4, 4),
        "conv_kernel": (8, 8, 8),
        "num_conv_pos_embeddings": 16,
        "num_conv_pos_embedding_groups": 2,
    }

    def check(self, class_name, settings, inputs, shares=(0.7, 0.9), others=(1, "cpu", "disk")):
        """The model spills from GPU 0 to each of `others`, lies where its map says, and gives the same output."""
        model_class = getattr(transformers, class_name)
        model = model_class(model_class.config_class(**settings)).eval()
        size = compute_module_sizes(model)[0][""]
        with torch.no_grad():
            expected = model(**inputs)[0]

        budgets = [{0: int(share * size), other: 2 * size} for share in shares for other in others if other != "disk"]
        if "disk" in others:
            budgets.append({0: int(shares[0] * size), "cpu": int(shares[0] * size)})
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            for budget in budgets:
                loaded = model_class.from_pretrained(
                    folder, device_map="auto", max_memory=dict(budget), offload_folder=folder
                )
                if max(budget.values()) > size:
                    self.assertEqual(set(loaded.hf_device_map.values()), set(budget))
                weights = dict(loaded.named_parameters(remove_duplicate=False))
                for name, place in expand_device_map(loaded.hf_device_map, list(weights)).items():
                    # An offloaded weight is on `meta` upstream, and on the CPU in the fork.
                    devices = ["meta", "cpu"] if place in ("cpu", "disk") else [place]
                    self.assertIn(weights[name].device, [*map(torch.device, devices)], f"{name} under {budget}")
                with torch.no_grad():
                    output = loaded(**{name: value.to(0) for name, value in inputs.items()})[0]
                torch.testing.assert_close(output.cpu(), expected, rtol=1e-4, atol=1e-4)

    def test_big_bird(self):
        settings = self.bert | {"max_position_embeddings": 256, "attention_type": "original_full"}
        self.check("BigBirdForMaskedLM", settings, {"input_ids": torch.arange(5, 12)[None]})

    def test_megatron_bert(self):
        settings = self.bert | {"hidden_size": 64}
        self.check("MegatronBertForPreTraining", settings, {"input_ids": torch.arange(5, 12)[None]})

    def test_wav2vec2(self):
        self.check("Wav2Vec2Model", self.speech, {"input_values": torch.randn(1, 1024)})

    def test_wav2vec2_with_stable_layer_norm(self):
        settings = self.speech | {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
        self.check("Wav2Vec2ForPreTraining", settings, {"input_values": torch.randn(1, 1024)})
