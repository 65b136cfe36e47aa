import unittest
from itertools import product

import torch
from parameterized import parameterized

from transformers import DynamicCache, EncoderDecoderCache, LlamaForCausalLM, StaticCache
from transformers.generation import UnbatchedClassifierFreeGuidanceLogitsProcessor
from transformers.testing_utils import require_accelerate, require_torch_gpu, require_torch_multi_gpu

from ..matrices import matrix
from ..placement_utils import (
    assert_same_tokens,
    generate,
    on,
    one_device_result,
    placed,
    tiny_inputs,
    tiny_model,
)


@require_accelerate
@require_torch_gpu
class ModelDeviceTest(unittest.TestCase):
    @parameterized.expand(["offloaded", "disk"])
    def test_inputs_can_go_to_the_device_of_an_offloaded_model(self, placement):
        model = tiny_model("llama")
        inputs, offloaded = tiny_inputs(model), placed(model, placement)
        self.assertEqual(offloaded.device, torch.device("cuda:0"))
        output = generate(offloaded, on(offloaded.device, inputs), max_new_tokens=5)
        assert_same_tokens(output, one_device_result(model, inputs, "cuda:0", max_new_tokens=5))

    def test_a_model_without_weights_is_on_meta(self):
        self.assertEqual(tiny_model("llama").to("meta").device, torch.device("meta"))


@require_torch_multi_gpu
class LoopDeviceTest(unittest.TestCase):
    @parameterized.expand(["cpu", "cuda:1"])
    def test_embeddings_own_the_loop(self, device):
        model = tiny_model("llama")
        inputs = {"inputs_embeds": model.get_input_embeddings()(tiny_inputs(model)["input_ids"]).detach()}
        output = generate(placed(model, "cuda:0"), on(device, inputs), max_new_tokens=5, min_new_tokens=5)
        assert_same_tokens(output, one_device_result(model, inputs, device, max_new_tokens=5, min_new_tokens=5))

    def test_encoder_outputs_own_the_loop(self):
        model = tiny_model("t5")
        inputs = tiny_inputs(model)
        encoded = placed(model, "cuda:1").get_encoder()(**on("cuda:1", inputs))
        output = placed(model, "cuda:0").generate(encoder_outputs=encoded, max_new_tokens=5)
        assert_same_tokens(output, one_device_result(model, inputs, "cuda:1", max_new_tokens=5))

    @parameterized.expand(["cuda:1", "split", "offloaded"])
    def test_without_a_prompt_the_model_owns_the_loop(self, placement):
        model = tiny_model("llama")
        target = placed(model, placement)
        output = generate(target, {}, max_new_tokens=5)
        assert_same_tokens(output, one_device_result(model, {}, target.device, max_new_tokens=5))


class LlamaWithOwnInputs(LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        return {"input_ids": input_ids, "use_cache": False}


@require_torch_gpu
class ModelCallTest(unittest.TestCase):
    @parameterized.expand(matrix(["llama", "t5", "llava"], ["cpu", "cuda:0", "cuda:1"], ["cpu", "cuda:1"]))
    @require_torch_multi_gpu
    def test_each_input_on_a_device_of_its_own(self, architecture, main_device, side_device):
        model = tiny_model(architecture)
        inputs = tiny_inputs(model, batch_size=2)
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.tensor([[5, 6], [7, 8]])
        scattered = on(side_device, inputs) | {"input_ids": inputs["input_ids"].to(main_device)}
        options = {"max_new_tokens": 5, "repetition_penalty": 1.3}
        output = generate(placed(model, "cuda:0"), scattered, **options)
        assert_same_tokens(output, one_device_result(model, inputs, main_device, **options))

    @parameterized.expand(product(["t5", "bart", "llava"], [1, 2]))
    def test_encoders_take_inputs_from_the_cpu(self, architecture, num_beams):
        model = tiny_model(architecture)
        inputs, options = tiny_inputs(model, batch_size=2), {"max_new_tokens": 5, "num_beams": num_beams}
        output = generate(placed(model, "cuda:0"), inputs, **options)
        assert_same_tokens(output, one_device_result(model, inputs, "cpu", **options))

    @parameterized.expand([1, 2])
    def test_a_model_that_prepares_its_own_inputs(self, num_beams):
        model = LlamaWithOwnInputs(tiny_model("llama").config).eval()
        inputs, options = tiny_inputs(model), {"max_new_tokens": 5, "num_beams": num_beams, "use_cache": False}
        output = generate(placed(model, "cuda:0"), inputs, **options)
        assert_same_tokens(output, one_device_result(model, inputs, "cpu", **options))


@require_torch_multi_gpu
class GuidanceTest(unittest.TestCase):
    @parameterized.expand(matrix(["cuda:0", "split"], ["cpu", "cuda:1"], ["cpu", "cuda:0"]))
    def test_negative_prompt_anywhere(self, placement, device, prompt_device):
        model = tiny_model("llama")
        inputs = tiny_inputs(model)
        options = {"max_new_tokens": 6, "guidance_scale": 2.0, "negative_prompt_ids": torch.tensor([[9, 10, 11]])}
        output = generate(placed(model, placement), on(device, inputs), **on(prompt_device, options))
        assert_same_tokens(output, one_device_result(model, inputs, device, **options))

    def test_a_plain_callable_as_the_model(self):
        model = placed(tiny_model("llama"), "cuda:0")
        ids, scores = torch.tensor([[5, 6]], device="cuda:0"), torch.arange(64.0, device="cuda:0")[None]
        guided = UnbatchedClassifierFreeGuidanceLogitsProcessor(2.0, lambda *args, **kwargs: model(*args, **kwargs))
        unconditional = model(ids[:, -1:]).logits[:, -1].log_softmax(-1)
        torch.testing.assert_close(guided(ids, scores), 2 * scores.log_softmax(-1) - unconditional)


@require_torch_multi_gpu
class CachePlacementTest(unittest.TestCase):
    CACHES = {
        "dynamic": lambda config: DynamicCache(config=config),
        "static": lambda config: StaticCache(config, max_cache_len=32),
        "offloaded": lambda config: DynamicCache(config=config, offloading=True),
    }

    @parameterized.expand(matrix(CACHES, ["cuda:1", "split"], ["cuda:0", "split", "cut", "offloaded"]))
    def test_cache_filled_under_another_placement(self, kind, first, second):
        model = tiny_model("mistral", sliding_window=6)
        inputs = on("cuda:0", tiny_inputs(model))
        cache = self.CACHES[kind](model.config)
        options = {"cache": cache, "max_new_tokens": 4, "eos_token_id": None, "disable_compile": True}

        start = generate(placed(model, first), inputs, **options)
        output = placed(model, second).generate(start, **options)

        assert_same_tokens(output, one_device_result(model, inputs, "cuda:0", max_new_tokens=8, eos_token_id=None))

    @parameterized.expand(["cuda:0", "split"])
    def test_cross_attention_cache_follows_too(self, placement):
        model = tiny_model("t5")
        inputs = tiny_inputs(model)
        options = {"cache": EncoderDecoderCache(DynamicCache(), DynamicCache()), "max_new_tokens": 3}

        start = generate(model, inputs, **options)
        options |= {"decoder_input_ids": start, "decoder_attention_mask": torch.ones_like(start)}
        output = generate(placed(model, placement), inputs, **options)

        assert_same_tokens(output, generate(model, inputs, max_new_tokens=6))


@require_torch_multi_gpu
class DeviceErrorNoteTest(unittest.TestCase):
    class Custom(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.ones(32, device="cuda:0")  # not a buffer, so no map moves it

        def forward(self, states):
            return states * self.table

    def test_the_note_names_the_module_its_entry_and_the_devices(self):
        model = placed(tiny_model("llama"), "split")
        model.model.layers[3].mlp.act_fn = self.Custom()
        with self.assertRaisesRegex(RuntimeError, "same device") as caught:
            generate(model, tiny_inputs(model), max_new_tokens=2)
        (note,) = caught.exception.__notes__
        self.assertEqual(
            note,
            "Device error in `model.layers.3.mlp.act_fn` of the model (Custom.forward). Its device map entry is "
            "'model.layers.3': 1. `states` is on cuda:1; its own tensors are on cuda:0",
        )

    def test_another_error_gets_none(self):
        model = tiny_model("llama")
        with self.assertRaises(RuntimeError) as caught:
            model.generate(inputs_embeds=torch.ones(1, 2, 3), max_new_tokens=2)
        self.assertFalse(hasattr(caught.exception, "__notes__"))


def test_embeddings_are_read_whole_under_a_chunk_size():
    model = tiny_model("llama")
    inputs = {"inputs_embeds": model.get_input_embeddings()(tiny_inputs(model)["input_ids"]), "max_new_tokens": 4}
    assert model.generate(**inputs, prefill_chunk_size=3).tolist() == model.generate(**inputs).tolist()
