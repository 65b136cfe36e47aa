import unittest

import pytest
import torch
from parameterized import parameterized

from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.testing_utils import require_torch, require_torch_gpu, require_torch_multi_gpu, slow

from ..placement_utils import (
    assert_same_tokens,
    blurred,
    generate,
    on,
    one_device_result,
    placed,
    tiny_inputs,
    tiny_model,
)


@require_torch
class UpdateModelKwargsTest(unittest.TestCase):
    def test_several_new_tokens_all_get_the_last_type(self):
        kwargs = {"token_type_ids": torch.tensor([[0, 1, 2]])}
        kwargs = tiny_model("gpt2")._update_model_kwargs_for_generation({}, kwargs, num_new_tokens=2)
        self.assertEqual(kwargs["token_type_ids"].tolist(), [[0, 1, 2, 2, 2]])


@require_torch
class CropTest(unittest.TestCase):
    def test_sliding_layers_that_were_never_used(self):
        cache, states = DynamicCache(config=tiny_model("sliding").config), torch.ones(1, 2, 3, 8)
        cache.update(states, states, layer_idx=0)
        cache.crop(-1)
        self.assertEqual([layer.get_seq_length() for layer in cache.layers], [2, 0, 0, 0])


@require_torch
class GenerationIntegrationTests(unittest.TestCase):
    @slow
    @require_torch_multi_gpu
    def test_assisted_decoding_in_different_gpu(self):
        model = tiny_model("mistral")
        inputs = tiny_inputs(model)
        target, assistant = placed(model, "cuda:0"), placed(blurred(model, 0.05), "cuda:1")
        for device in ("cpu", "cuda:0", "cuda:1"):
            with self.subTest(inputs=device):
                output = generate(target, on(device, inputs), assistant_model=assistant, max_new_tokens=20)
                assert_same_tokens(output, one_device_result(model, inputs, device, max_new_tokens=20))

    @slow
    @require_torch_gpu
    def test_assisted_decoding_in_gpu_cpu(self):
        model = tiny_model("mistral")
        inputs = tiny_inputs(model)
        target = placed(model, "cuda:0").to(torch.float16)
        assistant = blurred(model, 0.05).to(torch.bfloat16)
        options = {"max_new_tokens": 8, "min_new_tokens": 8}
        expected = generate(target, on("cuda:0", inputs), **options)
        for device in ("cpu", "cuda:0"):
            with self.subTest(inputs=device):
                output = generate(target, on(device, inputs), assistant_model=assistant, **options)
                assert_same_tokens(output, expected.to(device))

    @parameterized.expand(["cpu", "cuda:0", "cuda:1"])
    @require_torch_multi_gpu
    def test_assisted_sampling_in_different_gpu(self, device):
        model = tiny_model("pythia")
        inputs = tiny_inputs(model)
        target, assistant = placed(model, "cuda:0"), placed(blurred(model, 0.05), "cuda:1")
        # Each device has a generator of its own, so only a sample without chance in it can be compared.
        options = {"do_sample": True, "top_k": 1, "max_new_tokens": 12}
        output = generate(target, on(device, inputs), assistant_model=assistant, **options)
        assert_same_tokens(output, one_device_result(model, inputs, device, **options))

    @slow
    @pytest.mark.large_model
    @require_torch_multi_gpu
    def test_assisted_decoding_with_pythia_in_different_gpu(self):
        tokenizer = AutoTokenizer.from_pretrained("EleutherAI/pythia-1.4b-deduped")
        model = AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-1.4b-deduped").to("cuda:0")
        assistant = AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-160m-deduped").to("cuda:1")
        inputs = tokenizer("Alice and Bob", return_tensors="pt")

        # The report ran when the default length, 20, included the prompt.
        output = model.generate(**inputs, assistant_model=assistant, max_length=20)

        self.assertEqual(
            tokenizer.batch_decode(output, skip_special_tokens=True),
            ["Alice and Bob are sitting in a bar. Alice is drinking a beer and Bob is drinking a"],
        )
