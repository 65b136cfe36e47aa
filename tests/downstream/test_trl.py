"""TRL's trainers, with and without PEFT, give the losses of one GPU."""

import functools

import peft
import pytest
import torch

from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, set_seed

from ..placement_utils import placement_map, scratch_folder, tiny_model, tiny_tokenizer


pytestmark = [pytest.mark.downstream, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]
PAIRS = [
    {"prompt": "a cat", "chosen": " sat on", "rejected": " ran"},
    {"prompt": "the", "chosen": " hat", "rejected": " be a"},
]
ROWS = {
    "SFT": [{"text": "a cat sat on a hat"}, {"text": "the bee ran"}],
    "DPO": PAIRS,
    "Reward": PAIRS,
    "GRPO": [{"prompt": "a cat"}, {"prompt": "the"}],
    "RLOO": [{"prompt": "a cat"}, {"prompt": "the"}],
}


def reward(completions, **_):
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


@functools.cache
def losses(job, placement, with_lora):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tiny_model("llama").save_pretrained(folder := scratch_folder())
    kind, head = (
        (AutoModelForSequenceClassification, {"num_labels": 1}) if job == "Reward" else (AutoModelForCausalLM, {})
    )
    set_seed(0)
    model = kind.from_pretrained(folder, **head)
    model.set_device_map(placement_map(model, placement))

    settings = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "max_steps": 2, "logging_steps": 1}
    settings |= {"learning_rate": 0.01, "bf16": False, "save_strategy": "no", "report_to": "none"}
    options = {"peft_config": peft.LoraConfig(r=2, init_lora_weights=False)} if with_lora else {}
    if job in ("GRPO", "RLOO"):
        settings |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
        options["reward_funcs"] = reward
    arguments = getattr(trl, f"{job}Config")(scratch_folder(), **settings)
    if placement == "cuda:0":
        arguments._n_gpu = 1
    rows = datasets.Dataset.from_list(ROWS[job] * 2)
    set_seed(0)
    trainer = getattr(trl, f"{job}Trainer")(
        model, args=arguments, train_dataset=rows, eval_dataset=rows, processing_class=tiny_tokenizer(), **options
    )
    trainer.train()
    trainer.evaluate()
    return [row[key] for row in trainer.state.log_history for key in ("loss", "grad_norm", "eval_loss") if key in row]


@pytest.mark.parametrize("job", ROWS)
@pytest.mark.parametrize(
    ("placement", "with_lora"), [("split", False), ("cut", False), ("split", True), ("offloaded", True)]
)
def test_losses_equal_those_of_one_gpu(job, placement, with_lora):
    expected = losses(job, "cuda:0", with_lora)
    assert len(expected) == 5 and any(expected)
    torch.testing.assert_close(losses(job, placement, with_lora), expected, rtol=1e-3, atol=1e-4)
