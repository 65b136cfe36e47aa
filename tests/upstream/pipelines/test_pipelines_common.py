import tempfile
import unittest

import torch
from tokenizers import Tokenizer, models

from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, pipeline
from transformers.testing_utils import require_accelerate, require_torch_gpu, require_torch_multi_gpu


@require_torch_multi_gpu
class PipelineModelDeviceTest(unittest.TestCase):
    def test_model_stays_on_its_gpu(self):
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
            )
        ).to("cuda:1")
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, [])))

        pipe = pipeline("text-generation", model=model, tokenizer=tokenizer)
        self.assertEqual((pipe.device, model.device), (torch.device("cuda:1"),) * 2)


@require_accelerate
@require_torch_gpu
class PipelineDiskOffloadTest(unittest.TestCase):
    def test_first_entry_on_disk(self):
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
            )
        )
        vocab = {chr(59 + index): index for index in range(64)}
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocab, [])))
        options = {"max_new_tokens": 3, "do_sample": False}
        expected = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")("abc", **options)

        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            device_map = {"lm_head": "disk", "model": 0}
            offloaded = LlamaForCausalLM.from_pretrained(folder, device_map=device_map, offload_folder=folder)
            pipe = pipeline("text-generation", model=offloaded, tokenizer=tokenizer)
            self.assertEqual(pipe.device, torch.device("cuda:0"))
            self.assertEqual(pipe("abc", **options), expected)
