import unittest

from transformers import UdopConfig, UdopModel
from transformers.integrations.accelerate import expand_device_map, infer_auto_device_map
from transformers.testing_utils import require_accelerate, require_torch_multi_gpu


@require_accelerate
@require_torch_multi_gpu
class UdopAutomaticDeviceMapTest(unittest.TestCase):
    def test_blocks_stay_whole_and_ties_together(self):
        model = UdopModel(UdopConfig(vocab_size=99, d_model=32, d_ff=37, d_kv=8, num_layers=2, num_heads=4))
        size = model.get_memory_footprint()

        for percent in range(70, 120, 2):
            device_map = infer_auto_device_map(model, {0: size * percent // 100, 1: size * 2}, model._no_split_modules)
            self.assertEqual([name for name in device_map if ".block." in name and name.count(".") > 2], [])
            places = expand_device_map(device_map, list(model.state_dict()))
            for target, source in model.all_tied_weights_keys.items():
                self.assertEqual(places[target], places[source])
