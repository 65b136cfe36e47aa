import importlib.metadata
import unittest
import warnings
from unittest import mock

import numpy
import torch
from parameterized import parameterized
from peft import LoraConfig, PeftModel, get_peft_model

from transformers import BertConfig, BertLMHeadModel, LlamaForCausalLM, PreTrainedModel
from transformers.testing_utils import require_torch_multi_gpu

from ..placement_utils import (
    DECODER,
    assert_same_tokens,
    auto_memory,
    generate,
    placement_map,
    reloaded,
    scratch_folder,
    tiny_inputs,
    tiny_model,
)


class MapTestCase(unittest.TestCase):
    def assert_works(self, model, **options):
        loaded, inputs = reloaded(model, **options), tiny_inputs(model)
        assert_same_tokens(generate(loaded, inputs, max_new_tokens=4), generate(model, inputs, max_new_tokens=4))
        return loaded

    def assert_inner_entry_wins(self, device, place):
        device_map = {"": 0, "model.layers.1": device}
        loaded = self.assert_works(tiny_model("llama", num_hidden_layers=11), device_map=device_map)
        places = [str(layer.mlp.up_proj.weight.device) for layer in loaded.model.layers]
        self.assertEqual(places, ["cuda:0", place, *["cuda:0"] * 9])
        self.assertEqual(loaded.hf_device_map, device_map)


@require_torch_multi_gpu
class OffloadingMapTest(MapTestCase):
    """Apart from `WrittenMapTest`, since these also need the patch that keeps offloaded weights in RAM."""

    @parameterized.expand(["cpu", "disk"])
    def test_an_entry_inside_another(self, device):
        self.assert_inner_entry_wins(device, "cpu")


@require_torch_multi_gpu
class WrittenMapTest(MapTestCase):
    def test_an_entry_inside_another(self):
        self.assert_inner_entry_wins(1, "cuda:1")

    def test_the_default_may_be_any_gpu(self):
        loaded = self.assert_works(tiny_model("llama"), device_map={"": 1, "lm_head": 0})
        self.assertEqual([loaded.model.norm.weight.get_device(), loaded.lm_head.weight.get_device()], [1, 0])

    def test_t5_with_its_embeddings_apart(self):
        self.assert_works(tiny_model("t5"), device_map={"shared": 0, "encoder": 0, "decoder": 1, "lm_head": 1})

    @parameterized.expand(
        [(0, 1), (1, "cpu"), ("cpu", 1), (1, "disk"), ("disk", 1), ("disk", "cpu"), ("cpu", "disk"), ("disk", "disk")]
    )
    def test_tied_weights_apart(self, embeddings, head):
        device_map = {"": 0, "model.embed_tokens": embeddings, "lm_head": head}
        self.assert_works(tiny_model("llama", tie_word_embeddings=True), device_map=device_map)

    def test_a_tied_weight_needs_no_entry(self):
        self.assert_works(tiny_model("llama", tie_word_embeddings=True), device_map={"model": 1, "model.norm": 0})

    def test_a_buffer_needs_no_entry(self):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The following device_map keys")
            self.assert_works(tiny_model("bart"), device_map={"model.encoder": 0, "model": 1, "lm_head": 1})

    @parameterized.expand([1, "cpu", "disk"])
    def test_an_entry_that_names_a_weight(self, device):
        self.assert_works(tiny_model("llama"), device_map={"": 0, "model.layers.1.mlp.up_proj.weight": device})

    @parameterized.expand(
        [("cuda:1",), ("cuda",), (torch.device("cuda", 1),), (numpy.int64(1),), ("1",), (" CUDA:1 ",), ("CPU",)]
        + [(torch.device("cpu"),), ("cpu:0",)]
    )
    def test_spellings(self, device):
        for other in (0, "disk"):
            self.assert_works(tiny_model("llama"), device_map={"": device, "model.layers.1": other})

    @parameterized.expand([("cuda:1",), (torch.device("cpu"),), ("cuda:0",)])
    def test_the_map_keeps_the_users_spelling(self, device):
        device_map = {"": 0, "model.layers.1": device}
        self.assertEqual(self.assert_works(tiny_model("llama"), device_map=device_map).hf_device_map, device_map)

    def test_an_unknown_entry_is_only_a_warning_if_all_weights_have_a_place(self):
        with self.assertLogs("transformers", "WARNING") as logs:
            self.assert_works(tiny_model("llama"), device_map={"": 0, "model.layer.2": 1})
        self.assertIn("'model.layer.2' is not in the model: did you mean 'model.layers.2'?", logs.output[0])

    @parameterized.expand(
        [
            ({"modle": 1, "lm_head": 1}, "no place to 'model'. 'modle' is not in the model: did you mean 'model'"),
            ({"model.layers": 0, "lm_head": 1}, "no place to 'model.embed_tokens', 'model.norm'. Add them"),
            ({"model": 0}, "no place to 'lm_head'"),
            ({"model": 0, "lm_head": 77}, r"'lm_head' has the device 77, but this machine has only cuda:0, .*cpu"),
            ({"": "cuda:77"}, "'' has the device 'cuda:77'"),
            ({"model": 0, "lm_head": "gpu1"}, "'lm_head' has 'gpu1', which is not a device. Did you mean 'cuda:1'"),
            ({"model": 0, "lm_head": "disc"}, "Did you mean 'disk'"),
            ({"model": 0, "lm_head": -1}, "not a device"),
            ({"model": 0, "lm_head": None}, "not a device"),
        ]
    )
    def test_refused_before_any_weight_loads(self, device_map, message):
        with mock.patch.object(PreTrainedModel, "_load_pretrained_model") as load:
            with self.assertRaisesRegex(ValueError, message):
                reloaded(tiny_model("llama"), device_map=device_map)
        load.assert_not_called()


@require_torch_multi_gpu
class AutoMapTest(MapTestCase):
    def test_tied_bias(self):
        model = BertLMHeadModel(BertConfig(**DECODER, is_decoder=True, max_position_embeddings=16)).eval()
        for first_gpu in range(2_000, 24_000, 2_000):
            self.assert_works(model, device_map="sequential", max_memory={0: first_gpu + 9_000, 1: 2**20})

    def test_a_list_that_matches_no_module(self):
        model = tiny_model("llama")
        with mock.patch.object(LlamaForCausalLM.__base__, "_no_split_modules", ["DecoderLayer"]):
            self.assert_works(model, device_map="auto", max_memory=auto_memory(model, 2))

    def test_balanced_low_0_on_later_gpus(self):
        if torch.cuda.device_count() < 4:
            self.skipTest("needs 4 GPUs")
        memory = {2: 2**20, 3: 2**20}
        loaded = self.assert_works(tiny_model("llama"), device_map="balanced_low_0", max_memory=memory)
        self.assertEqual(loaded.device, torch.device("cuda:3"))


@require_torch_multi_gpu
class PeftDispatchTest(MapTestCase):
    def test_the_net_follows_a_dispatch_through_peft(self):
        """Loading an adapter into an offloaded model makes PEFT dispatch it anew."""
        model, folder = tiny_model("llama"), scratch_folder()
        inputs = tiny_inputs(model)
        offloaded = reloaded(model, device_map={"": 0, "model.layers.3": "cpu"})
        device_map = placement_map(model, "cut")
        device_map = {f"base_model.model.{name}": "cpu" if "layers.3" in name else d for name, d in device_map.items()}
        config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        reference = get_peft_model(model, config).eval()
        reference.save_pretrained(folder)

        tuned = PeftModel.from_pretrained(offloaded, folder, device_map=device_map)

        assert_same_tokens(generate(tuned, inputs, max_new_tokens=4), generate(reference, inputs, max_new_tokens=4))


@require_torch_multi_gpu
class PatternTest(unittest.TestCase):
    def places(self, device_map):
        reference = tiny_model("mixtral")
        results = []
        for model in (reloaded(reference, device_map=device_map), tiny_model("mixtral").set_device_map(device_map)):
            assert_same_tokens(*(generate(each, tiny_inputs(model), max_new_tokens=3) for each in (model, reference)))
            results.append([str(layer.mlp.experts.down_proj.device) for layer in model.model.layers])
        self.assertEqual(*results)
        return results[0]

    def test_an_exact_name_wins_in_any_order(self):
        entries = [("model.layers.2.mlp.experts", 1), ("model.layers.*.mlp.experts", "cpu"), ("", 0)]
        for device_map in (dict(entries), dict(reversed(entries))):
            self.assertEqual(self.places(device_map), ["cpu", "cpu", "cuda:1", "cpu"])

    def test_a_pattern_names_the_outermost_matches(self):
        device_map = {"": 0, "model.layers.*": 1, "model.layers.0": 0, "*.[3].mlp.experts": "cpu"}
        self.assertEqual(self.places(device_map), ["cuda:0", "cuda:1", "cuda:1", "cpu"])

    def test_two_that_disagree(self):
        self.places({"": 0, "*.experts": 1, "*.1.mlp.experts": "cuda:1"})
        with self.assertRaisesRegex(
            ValueError, r"'\*\.experts' and '\*\.1\.mlp\.experts' disagree on 'model.layers.1"
        ):
            self.places({"": 0, "*.experts": 1, "*.1.mlp.experts": "cpu"})

    def test_one_that_matches_nothing(self):
        with self.assertLogs("transformers.placement.parsed_map", "WARNING") as logs:
            self.places({"": 0, "model.layers.*.mlp.expert": "cpu"})
        self.assertRegex(logs.output[0], r"is not in the model: did you mean 'model.layers.\*.mlp.experts'")

    @parameterized.expand([("cpu:0",), (torch.device("cpu", 0),)])
    def test_the_cpu_with_an_index(self, cpu):
        self.assertEqual(self.places({"": cpu, "model.layers.1": 0}), ["cpu", "cuda:0", "cpu", "cpu"])


@require_torch_multi_gpu
class FilledGpusTest(unittest.TestCase):
    @parameterized.expand(
        [("balanced_low_0", 0.5, 0.8), ("balanced", 0.9, 0.3), ("auto", 1.02, 0.01), ("sequential", 0.58, 0.58)]
    )
    def test_nothing_is_offloaded_while_a_gpu_has_room(self, strategy, *shares):
        reference = tiny_model("llama", num_hidden_layers=8)
        memory = {gpu: int(share * reference.get_memory_footprint()) for gpu, share in enumerate(shares)}
        model = reloaded(reference, device_map=strategy, max_memory=memory)
        self.assertFalse(any(weight.is_cpu for weight in model.parameters()))
        for gpu, size in memory.items():
            self.assertLessEqual(sum(each.nbytes for each in model.parameters() if each.device.index == gpu), size)
        assert_same_tokens(*(generate(each, tiny_inputs(model), max_new_tokens=3) for each in (model, reference)))

    def test_a_larger_gpu_is_filled_before_the_rest_is_offloaded(self):
        reference = tiny_model("llama", num_hidden_layers=20)
        size = reference.get_memory_footprint()
        model = reloaded(
            reference, device_map="auto", max_memory={0: int(0.8 * size), 1: int(0.1 * size), "cpu": size}
        )
        share = sum(each.nbytes for each in model.parameters() if each.device.index == 0) / size
        self.assertTrue(0.7 < share < 0.76, share)


class OldAccelerateTest(unittest.TestCase):
    def test_it_is_named_when_a_map_is_first_used(self):
        model, version = tiny_model("llama"), importlib.metadata.version
        with mock.patch(
            "importlib.metadata.version", lambda name: "1.10.1" if name == "accelerate" else version(name)
        ):
            reloaded(model)
            for use in (lambda: reloaded(model, device_map="auto"), lambda: model.set_device_map("cpu")):
                self.assertRaisesRegex(ImportError, r"accelerate>=1.16.0 .* found accelerate==1.10.1", use)


def test_every_name_that_dir_lists_can_be_read():
    """optimum reads them all when it loads a GPTQ model."""
    model = tiny_model("llama")
    assert not {"hf_device_map", "_hf_hook"} & set(dir(model))
    model.hf_device_map = {"": "cpu"}
    assert "hf_device_map" in dir(model)
