"""`load_adapter` gives the adapter that was saved, under any placement."""

import copy

import peft
import pytest
import torch

from ..placement_utils import placed, scratch_folder, tiny_inputs, tiny_model


# Each has weights whose saved name is not the one that they have in the model.
SETTINGS = {
    "dora": {"use_dora": True, "target_modules": ["embed_tokens", "v_proj"]},
    "whole modules": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    "tokens": {"target_modules": ["v_proj"], "trainable_token_indices": list(range(32))},
}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    ("kind", "placement"),
    [("dora", "cuda:1"), ("dora", "split"), ("dora", "disk"), ("whole modules", "offloaded"), ("tokens", "split")],
)
def test_it_equals_pefts_own_loader(kind, placement):
    base, folder = tiny_model("llama"), scratch_folder()
    trained = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, **SETTINGS[kind]))
    for weight in trained.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.5)
    trained.save_pretrained(folder)
    ids = tiny_inputs(base)["input_ids"]

    model = placed(base, placement)
    model.load_adapter(folder)

    expected = peft.PeftModel.from_pretrained(base, folder)(ids).logits
    torch.testing.assert_close(model(ids.to(model.device)).logits.cpu(), expected, rtol=1e-3, atol=1e-3)
