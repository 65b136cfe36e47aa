import unittest

import torch
from parameterized import parameterized
from peft import LoraConfig, get_peft_model

from transformers import Trainer, TrainingArguments, set_seed
from transformers.testing_utils import require_torch_multi_gpu

from ..placement_utils import placed, scratch_folder, tiny_inputs, tiny_model


def fine_tune(model, folder, checkpoint=None):
    """The losses, and the adapter that training leaves."""
    set_seed(0)
    tuned = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM"))
    rows = [{"input_ids": ids, "labels": ids} for ids in tiny_inputs(model, 4)["input_ids"]]
    settings = {"max_steps": 3, "learning_rate": 0.1, "optim": "sgd", "logging_steps": 1, "report_to": "none"}
    arguments = TrainingArguments(folder, per_device_train_batch_size=2, disable_tqdm=True, save_steps=1, **settings)
    arguments._n_gpu = 1  # or a model on one GPU would be copied to all of them
    trainer = Trainer(tuned, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=checkpoint)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, {name: weight.cpu() for name, weight in tuned.named_parameters() if weight.requires_grad}


@require_torch_multi_gpu
class LoraFineTuningTest(unittest.TestCase):
    @parameterized.expand(["split", "cut"])
    def test_equals_one_gpu(self, placement):
        model = tiny_model("llama")
        folder = scratch_folder()
        _, adapter = expected = fine_tune(placed(model, "cuda:0"), scratch_folder())
        whole_run = fine_tune(placed(model, placement), folder)
        resumed = fine_tune(placed(model, placement), scratch_folder(), checkpoint=f"{folder}/checkpoint-1")
        torch.testing.assert_close([whole_run, resumed], [expected] * 2, rtol=1e-3, atol=1e-4)
        self.assertTrue(all(weight.any() for weight in adapter.values()))
