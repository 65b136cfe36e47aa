import re
import unittest
from unittest import mock

import pytest
from parameterized import parameterized

import transformers
from transformers import BitsAndBytesConfig, LlamaConfig
from transformers.testing_utils import require_bitsandbytes, require_torch, require_torch_multi_gpu

from ..placement_utils import assert_same_tokens, generate, on, scratch_folder, tiny_inputs, tiny_model


GIB = 2**30
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
KINDS = ["llama", "mixtral", "sliding", "hybrid", "t5", "bart"]


def saved(thing):
    folder = scratch_folder()
    thing.save_pretrained(folder)
    return folder


def config_only(sizes):
    return saved(LlamaConfig(dtype="bfloat16", **sizes))


def plan_placement(*args, **kwargs):
    return transformers.plan_placement(*args, **kwargs)


def total(plan, name):
    return sum(row[name] for row in plan.to_dict()["devices"])


def need(folder, **workload):
    """Without replay, which a plan gives up before it offloads."""
    return 2**40 - plan_placement(folder, max_memory={0: 2**40}, **{"use_cuda_graph": False} | workload).free()[0]


def cache_bytes(cache):
    if hasattr(cache, "self_attention_cache"):
        return cache_bytes(cache.self_attention_cache) + cache_bytes(cache.cross_attention_cache)
    tensors = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    for name in ("conv_states", "recurrent_states"):
        tensors += [state for layer in cache.layers for state in getattr(layer, name, {}).values()]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


@require_torch
@pytest.mark.cpu_only
class PredictionTest(unittest.TestCase):
    @parameterized.expand([(kind, beams) for kind in KINDS for beams in (1, 2)])
    def test_weights_and_cache(self, kind, num_beams):
        model = tiny_model(kind, **({"num_key_value_heads": 1} if kind == "llama" else {}))
        plan = plan_placement(saved(model), max_memory={0: GIB}, batch_size=2, max_length=40, num_beams=num_beams)
        inputs = tiny_inputs(model, 2, length=40 if model.config.is_encoder_decoder else 30)
        options = {"max_length": 40, "num_beams": num_beams, "eos_token_id": None, "return_dict_in_generate": True}

        cache = generate(model, inputs, **options).cache

        weights = sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])
        self.assertAlmostEqual(total(plan, "weights") / weights, 1, delta=0.05)
        self.assertAlmostEqual(total(plan, "cache") / cache_bytes(cache), 1, delta=0.05)

    def test_dtype_and_the_known_size_of_a_70b_model(self):
        folder = config_only(LLAMA_70B)
        plans = [plan_placement(folder, max_memory={0: "1TB"}, dtype=dtype) for dtype in (None, "fp32")]
        self.assertEqual([round(total(plan, "weights") / 70_553_706_496, 3) for plan in plans], [2, 4])
        self.assertEqual(total(plans[0], "cache"), 80 * 2 * 8 * 128 * 2 * 4096)

    @parameterized.expand([("load_in_8bit", 1), ("load_in_4bit", 0.5 + 4 / 64)])
    @require_bitsandbytes
    def test_quantized_weights(self, flag, bytes_per_weight):
        config = BitsAndBytesConfig(**{flag: True})
        plan = plan_placement(config_only(LLAMA_70B), max_memory={0: "1TB"}, quantization_config=config)
        embeddings = 2 * 128256 * 8192
        expected = 2 * embeddings + (70_553_706_496 - embeddings) * bytes_per_weight
        self.assertAlmostEqual(total(plan, "weights") / expected, 1, delta=0.01)


@require_torch
@pytest.mark.cpu_only
class ChoiceTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.large, cls.small = config_only(LLAMA_70B), config_only(LLAMA_1B)

    def plan(self, gib, cpu=0, **options):
        memory = {gpu: int(size * GIB) for gpu, size in enumerate(gib)} | ({"cpu": cpu * GIB} if cpu else {})
        plan = plan_placement(self.large, max_memory=memory, **options)
        self.assertGreaterEqual(min(plan.free().values()), 0)
        self.assertEqual(plan.to_dict()["cut_blocks"] + plan.to_dict()["tied_apart"], [])
        return plan

    def test_a_model_that_fits_on_one_gpu_gets_one(self):
        self.assertEqual(plan_placement(self.small, max_memory=dict.fromkeys(range(4), "16GiB")).device_map, {"": 0})

    def test_the_fewest_gpus_and_crossings(self):
        plan = self.plan([24, 80, 24, 80], cpu=500)
        self.assertEqual(set(plan.device_map.values()), {1, 3})
        self.assertEqual(len(plan.to_dict()["crossings"]), 1)

    def test_offload_comes_last_and_adds_no_crossing(self):
        plan = self.plan([40, 40], cpu=500)
        self.assertEqual(set(plan.device_map.values()), {0, 1, "cpu"})
        self.assertEqual(len(plan.to_dict()["crossings"]), 1)
        self.assertLess(max(plan.free()[0], plan.free()[1]), 2 * GIB)

    def test_the_disk_is_used_only_if_it_is_given(self):
        memory = {"cpu": "64GiB"}
        self.assertRaisesRegex(ValueError, "more on CPU", plan_placement, self.large, max_memory=memory)
        plan = plan_placement(self.large, max_memory=memory | {"disk": "1TB"})
        self.assertEqual(set(plan.device_map.values()), {"cpu", "disk"})

    @parameterized.expand([([80, 80, 24], 2, {0, 1}), ([80, 80], 1, {0, 1}), ([68, 68], "cpu", {0, 1})])
    def test_the_draft_is_whole_and_never_pushes_the_target_off(self, gib, draft_device, target_devices):
        plan = self.plan(gib, cpu=500, assistant=self.small)
        self.assertEqual(plan.assistant_device_map, {"": draft_device})
        self.assertEqual(set(plan.device_map.values()), target_devices)

    def test_what_the_error_proposes_is_just_enough(self):
        with self.assertRaises(ValueError) as caught:
            self.plan([80, 80], batch_size=32)
        extra, batch_size, max_length = re.search(
            r"needs ([\d.]+) GiB more on GPU 1. It would fit with batch_size=(\d+), or with max_length=(\d+)",
            str(caught.exception),
        ).groups()
        self.plan([80, 80 + float(extra) + 0.1], batch_size=32)
        self.plan([80, 80], batch_size=int(batch_size))
        self.plan([80, 80], batch_size=32, max_length=int(max_length))
        self.assertRaises(ValueError, self.plan, [80, 80 + float(extra) - 0.2], batch_size=32)
        self.assertRaises(ValueError, self.plan, [80, 80], batch_size=int(batch_size) + 1)
        self.assertRaisesRegex(ValueError, "No batch size or length would fit", self.plan, [24])

    def test_without_max_memory_it_keeps_a_margin(self):
        with mock.patch("transformers.integrations.accelerate.accelerate_max_memory", return_value={0: 10 * GIB}):
            self.assertEqual(total(plan_placement(self.small), "budget"), 9 * GIB)


@require_torch_multi_gpu
class PlanInUseTest(unittest.TestCase):
    @parameterized.expand([(0.6, 0.6), (0.6, 0.1)])
    def test_the_maps_load_and_generate(self, *shares):
        model = tiny_model("llama", tie_word_embeddings=True, num_hidden_layers=8)
        folder, draft_folder = saved(model), saved(tiny_model("llama", num_hidden_layers=1))
        memory = {gpu: int(1.5 * share * need(folder, max_length=16)) for gpu, share in enumerate(shares)}
        plan = plan_placement(folder, draft_folder, memory | {"cpu": GIB}, max_length=16)

        target = type(model).from_pretrained(folder, device_map=plan.device_map)
        draft = type(model).from_pretrained(draft_folder, device_map=plan.assistant_device_map)

        self.assertGreater(len(set(target.hf_device_map.values())), 1)
        output = generate(target, on("cuda:0", tiny_inputs(model)), assistant_model=draft, max_length=16)
        assert_same_tokens(output.cpu(), generate(model, tiny_inputs(model), max_length=16))
