"""PEFT's learned prompts give the results of a model with no map, wherever the model and the inputs are."""

import copy

import pytest
import torch
from peft import (
    MultitaskPromptTuningConfig,
    PrefixTuningConfig,
    PromptEncoderConfig,
    PromptTuningConfig,
    get_peft_model,
)

from sweep.entries import entries
from sweep.tiny_configs import tiny_model as tiny_model_of
from transformers.testing_utils import require_torch_multi_gpu

from ..matrices import matrix
from ..placement_utils import DECODER, build, on, placement_map, tiny_model


CONFIGS = {
    "prompt": PromptTuningConfig,
    "prefix": PrefixTuningConfig,
    "encoded": lambda **settings: PromptEncoderConfig(encoder_hidden_size=8, **settings),
}
MAPS = {"one GPU": {"": 1}, "split": "split", "offloaded": "offloaded"}
IDS = torch.tensor([[21, 22, 23, 24, 25], [26, 27, 28, 29, 30]])
INPUTS = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
HEADS = {
    "SEQ_CLS": ("BertForSequenceClassification", {"labels": torch.tensor([0, 1])}),
    "TOKEN_CLS": ("BertForTokenClassification", {"labels": IDS % 2}),
    "QUESTION_ANS": ("BertForQuestionAnswering", {"start_positions": IDS[:, 0] % 2, "end_positions": IDS[:, 0] % 4}),
}
OPTIONS = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def base_model(architecture):
    if architecture == "llava":
        return tiny_model_of(next(entry for entry in entries() if entry.name == "image-text/llava"))
    return tiny_model(architecture)


def task_of(model):
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"


def tuned(model, config):
    """In float64: a split sums T5's gradients in another order, which float32 would show."""
    torch.manual_seed(0)
    return get_peft_model(model, copy.deepcopy(config)).double().eval()


def placed_and_tuned(model, config, placement, is_placed_first):
    device_map = placement_map(model, MAPS[placement])
    if is_placed_first:
        return tuned(model.set_device_map(device_map), config)
    wrapper = tuned(model, config)
    wrapper.set_device_map(device_map)
    return wrapper


def training_step(model, inputs):
    loss = model(**inputs).loss
    assert loss.device == inputs["input_ids"].device
    loss.backward()
    return loss, [weight.grad for weight in model.parameters() if weight.requires_grad]


def results(model, inputs):
    generated = model.generate(**inputs, **OPTIONS)
    assert generated.sequences.device == inputs["input_ids"].device
    return generated.logits, training_step(model, inputs | {"labels": inputs["input_ids"]})


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-5, atol=1e-5)


@require_torch_multi_gpu
@pytest.mark.parametrize(
    ("architecture", "method", "placement", "is_placed_first", "device"),
    matrix(["llama", "t5", "llava"], list(CONFIGS), list(MAPS), [True, False], ["cpu", "cuda:0"]),
)
def test_logits_loss_and_gradients(architecture, method, placement, is_placed_first, device):
    model = base_model(architecture)
    config = CONFIGS[method](task_type=task_of(model), num_virtual_tokens=4)
    expected = results(tuned(copy.deepcopy(model), config), INPUTS)
    assert_same(results(placed_and_tuned(model, config, placement, is_placed_first), on(device, INPUTS)), expected)


@require_torch_multi_gpu
@pytest.mark.parametrize(
    ("placement", "is_placed_first", "device"), matrix(list(MAPS), [True, False], ["cpu", "cuda:0"])
)
def test_a_prompt_for_each_task(placement, is_placed_first, device):
    model = tiny_model("llama")
    config = MultitaskPromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4, num_tasks=2)
    inputs = INPUTS | {"task_ids": torch.tensor([1, 0])}
    expected = results(tuned(copy.deepcopy(model), config), inputs)
    assert_same(results(placed_and_tuned(model, config, placement, is_placed_first), on(device, inputs)), expected)


@require_torch_multi_gpu
@pytest.mark.parametrize(
    ("task", "placement", "is_placed_first", "device"),
    matrix(list(HEADS), list(MAPS), [True, False], ["cpu", "cuda:0"]),
)
def test_a_prefix_for_a_head_that_takes_no_cache(task, placement, is_placed_first, device):
    class_name, labels = HEADS[task]
    model = build(class_name, **DECODER)
    config = PrefixTuningConfig(task_type=task, num_virtual_tokens=4)
    expected = training_step(tuned(copy.deepcopy(model), config), INPUTS | labels)
    wrapper = placed_and_tuned(model, config, placement, is_placed_first)
    assert_same(training_step(wrapper, on(device, INPUTS | labels)), expected)
