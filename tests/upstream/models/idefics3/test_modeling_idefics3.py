import unittest

from transformers import Idefics3VisionConfig, Idefics3VisionTransformer
from transformers.integrations.accelerate import infer_auto_device_map
from transformers.testing_utils import require_accelerate, require_torch_multi_gpu


@require_accelerate
@require_torch_multi_gpu
class Idefics3NoSplitModulesTest(unittest.TestCase):
    def test_automatic_maps_keep_vision_layers_whole(self):
        config = Idefics3VisionConfig(
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=8,
            patch_size=4,
        )
        model = Idefics3VisionTransformer(config)

        for size in range(8_000, 32_000, 2_000):
            device_map = infer_auto_device_map(model, {0: size, 1: 2**20}, model._no_split_modules)
            self.assertEqual([name for name in device_map if name.count(".") > 2], [])
