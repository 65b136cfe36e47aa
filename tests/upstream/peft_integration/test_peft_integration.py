import tempfile
import unittest

import torch

from transformers import LlamaConfig, LlamaForCausalLM
from transformers.testing_utils import require_peft, require_torch


@require_peft
@require_torch
class LoadDoraAdapterTest(unittest.TestCase):
    def test_magnitudes_are_loaded(self):
        from peft import LoraConfig, get_peft_model

        def base_model():
            torch.manual_seed(0)
            sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
            return LlamaForCausalLM(LlamaConfig(vocab_size=32, initializer_range=0.5, **sizes)).eval()

        trained = get_peft_model(base_model(), LoraConfig(target_modules=["v_proj"], use_dora=True))
        for weight in trained.parameters():
            if weight.requires_grad:
                weight.data.normal_()
        model = base_model()
        with tempfile.TemporaryDirectory() as folder:
            trained.save_pretrained(folder)
            model.load_adapter(folder, adapter_name="dora")

        input_ids = torch.tensor([[5, 6, 7]])
        torch.testing.assert_close(model(input_ids).logits, trained(input_ids).logits)


@require_peft
@require_torch
class LoadShiraAdapterTest(unittest.TestCase):
    def test_indices_are_loaded(self):
        from peft import ShiraConfig, get_peft_model

        def base_model():
            torch.manual_seed(0)
            sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
            return LlamaForCausalLM(LlamaConfig(vocab_size=32, initializer_range=0.5, **sizes)).eval()

        config = ShiraConfig(r=1, target_modules=["v_proj"])
        config.mask_fn = lambda layer, r, **kwargs: (torch.arange(256) < 32).view(16, 16).float()
        trained = get_peft_model(base_model(), config)
        for weight in trained.parameters():
            if weight.requires_grad:
                weight.data.normal_()
        model = base_model()
        with tempfile.TemporaryDirectory() as folder:
            trained.save_pretrained(folder)
            model.load_adapter(folder, adapter_name="shira")

        input_ids = torch.tensor([[5, 6, 7]])
        torch.testing.assert_close(model(input_ids).logits, trained(input_ids).logits)


@require_peft
@require_torch
class ActivatedLoraTest(unittest.TestCase):
    def test_it_is_refused_and_not_ignored(self):
        from peft import LoraConfig, get_peft_model

        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=32, **sizes)
        adapter = LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], alora_invocation_tokens=[5, 6])
        model = LlamaForCausalLM(config)
        names = list(model.state_dict())

        with tempfile.TemporaryDirectory() as folder:
            get_peft_model(LlamaForCausalLM(config), adapter).save_pretrained(folder)
            with self.assertRaisesRegex(ValueError, "PeftModel.from_pretrained"):
                model.load_adapter(folder)
        with self.assertRaisesRegex(ValueError, "get_peft_model"):
            model.add_adapter(adapter)
        self.assertEqual(list(model.state_dict()), names)
        self.assertFalse(model._hf_peft_config_loaded)
