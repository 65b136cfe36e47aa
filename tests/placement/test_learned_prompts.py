"""PEFT's learned prompts give the results of a model with no map, wherever the model and the inputs are."""

import copy

import pytest
import torch
from peft import PrefixTuningConfig, PromptEncoderConfig, PromptTuningConfig, get_peft_model

from sweep.entries import entries
from sweep.tiny_configs import tiny_model as tiny_model_of
from transformers.testing_utils import require_torch_multi_gpu

from ..matrices import matrix
from ..placement_utils import on, placement_map, tiny_model


CONFIGS = {
    "prompt": PromptTuningConfig,
    "prefix": PrefixTuningConfig,
    "encoded": lambda **settings: PromptEncoderConfig(encoder_hidden_size=8, **settings),
}
MAPS = {"one GPU": {"": 1}, "split": "split", "offloaded": "offloaded"}
IDS = torch.tensor([[21, 22, 23, 24, 25], [26, 27, 28, 29, 30]])
INPUTS = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
OPTIONS = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def base_model(architecture):
    if architecture == "llava":
        return tiny_model_of(next(entry for entry in entries() if entry.name == "image-text/llava"))
    return tiny_model(architecture)


def tuned(model, method):
    torch.manual_seed(0)
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    return get_peft_model(model, CONFIGS[method](task_type=task, num_virtual_tokens=4)).eval()


def results(model, device):
    inputs = on(device, INPUTS)
    generated = model.generate(**inputs, **OPTIONS)
    loss = model(**inputs, labels=inputs["input_ids"]).loss
    assert generated.sequences.device == loss.device == inputs["input_ids"].device
    loss.backward()
    return generated.logits, loss, [weight.grad for weight in model.prompt_encoder.parameters()]


@require_torch_multi_gpu
@pytest.mark.parametrize(
    ("architecture", "method", "placement", "is_placed_first", "device"),
    matrix(["llama", "t5", "llava"], list(CONFIGS), list(MAPS), [True, False], ["cpu", "cuda:0"]),
)
def test_logits_loss_and_gradients(architecture, method, placement, is_placed_first, device):
    model = base_model(architecture)
    expected = results(tuned(copy.deepcopy(model), method), "cpu")

    device_map = placement_map(model, MAPS[placement])
    if is_placed_first:
        wrapper = tuned(model.set_device_map(device_map), method)
    else:
        wrapper = tuned(model, method)
        wrapper.set_device_map(device_map)
    torch.testing.assert_close(results(wrapper, device), expected, check_device=False, rtol=1e-4, atol=1e-4)
