import unittest
from itertools import product

import torch
from parameterized import parameterized

from transformers import pipeline
from transformers.testing_utils import require_torch, require_torch_multi_gpu, slow

from ..placement_utils import count_forwards, placed, scratch_folder, tiny_model, tiny_tokenizer


def complete(model, **kwargs):
    pipe = pipeline("text-generation", model=model, tokenizer=tiny_tokenizer(), **kwargs)
    return pipe("the cat sat", do_sample=False, max_new_tokens=8)


@require_torch_multi_gpu
class PipelinePlacementTest(unittest.TestCase):
    @parameterized.expand(product(["cuda:1", "split", "offloaded", "disk"], [None, "cpu", "cuda:1"]))
    def test_any_placement(self, target, draft):
        model = tiny_model("llama")
        drafting = {"assistant_model": placed(tiny_model("llama", vocab_size=72), draft)} if draft else {}
        self.assertEqual(complete(placed(model, target), **drafting), complete(model, device="cpu"))

    @parameterized.expand([("cuda:1", None, "cuda:1"), ("cpu", None, "cuda:0"), ("cuda:1", 0, "cuda:0")])
    def test_where_the_model_ends_up(self, placement, device, expected):
        model = placed(tiny_model("llama"), placement)
        complete(model, device=device)
        self.assertEqual(model.device, torch.device(expected))


@require_torch_multi_gpu
class AssistantDeviceTest(unittest.TestCase):
    def pipe(self, **kwargs):
        folder = scratch_folder()
        tiny_model("llama").save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        return pipeline("text-generation", model=folder, device=0, **{"assistant_model": folder} | kwargs)

    @parameterized.expand([(None, "cuda:0"), (1, "cuda:1"), ("cuda:1", "cuda:1"), ("cpu", "cpu"), (-1, "cpu")])
    def test_where_a_named_assistant_goes(self, assistant_device, expected):
        pipe = self.pipe(assistant_device=assistant_device)
        self.assertEqual(pipe.assistant_model.device, torch.device(expected))
        self.assertEqual(pipe("the cat sat", do_sample=False, max_new_tokens=8), complete(tiny_model("llama")))

    def test_bad_arguments(self):
        self.assertRaisesRegex(ValueError, "`assistant_device` has the device 77", self.pipe, assistant_device=77)
        self.assertRaisesRegex(
            ValueError, "needs an `assistant_model`", self.pipe, assistant_device=1, assistant_model=None
        )


@require_torch
class SpeechPipelineTest(unittest.TestCase):
    @slow
    def test_the_assistant_runs_unless_beams_are_asked_for(self):
        name = "openai/whisper-tiny"
        pipe = pipeline("automatic-speech-recognition", model=name, assistant_model=name, max_new_tokens=4)
        for options, is_used in [({}, True), ({"num_beams": 2}, False)]:
            with count_forwards(pipe.assistant_model) as calls:
                pipe(torch.zeros(16_000).numpy(), generate_kwargs={"language": "en", **options})
            self.assertEqual(bool(calls), is_used)
